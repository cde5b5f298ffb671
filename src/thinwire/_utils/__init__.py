"""Small modules that import nothing else of thinwire but its errors."""
