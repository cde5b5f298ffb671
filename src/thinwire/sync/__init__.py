"""Keeps replicas equal. Begin with `transaction.py`, which every step of every optimizer goes through."""

from thinwire.sync.agreement import in_fp32
from thinwire.sync.replica import Outcome, Proposal, Replica, Result, Skips, is_trained
from thinwire.sync.replicas import Replicas, find_replicas
from thinwire.sync.transaction import Transaction

__all__ = [
    "Outcome",
    "Proposal",
    "Replica",
    "Replicas",
    "Result",
    "Skips",
    "Transaction",
    "find_replicas",
    "in_fp32",
    "is_trained",
]
