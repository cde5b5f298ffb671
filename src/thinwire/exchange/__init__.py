"""What is sent. An exchange owns its wire format, and gives every member the same result."""

from thinwire.exchange.codec import Quantized
from thinwire.exchange.header import WIRE_VERSION, Activity, Flag, Header, Standing
from thinwire.exchange.layout import Bucket, Layout
from thinwire.exchange.top_k import TopK
from thinwire.exchange.vote import Proposer, Vote, VoteSetup

__all__ = [
    "WIRE_VERSION",
    "Activity",
    "Bucket",
    "Flag",
    "Header",
    "Layout",
    "Proposer",
    "Quantized",
    "Standing",
    "TopK",
    "Vote",
    "VoteSetup",
]
