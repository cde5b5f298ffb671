"""Opens a file of any format, encoding and compression, as records or as plain text."""
