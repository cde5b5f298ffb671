"""Predicts a strategy's memory, traffic and step time from a cluster and a workload."""
