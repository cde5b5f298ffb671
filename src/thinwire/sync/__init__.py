"""Keeps replicas equal. Begin with `transaction.py`, which every step of every optimizer goes through."""

from thinwire.sync.agreement import in_fp32
from thinwire.sync.replica import Aggregate, Outcome, Proposal, Replica, Skips, is_trained
from thinwire.sync.replicas import Replicas, find_replicas
from thinwire.sync.transaction import Transaction

__all__ = [
    "Aggregate",
    "Outcome",
    "Proposal",
    "Replica",
    "Replicas",
    "Skips",
    "Transaction",
    "find_replicas",
    "in_fp32",
    "is_trained",
]
