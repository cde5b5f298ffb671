"""The one launcher, loop and run folder. `thinwire train` and the recipes are jobs that they run."""
