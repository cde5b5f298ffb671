"""What the benchmarks import: test hosts, their workers, the tasks and the peers of the race."""
