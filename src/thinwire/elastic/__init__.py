"""A group whose members may die, freeze, leave and join. docs/failures.md has the failure model.

`ElasticGroup`, in group.py, is built from three parts, each of which uses only those above it:

    membership/   agrees with the other processes on a member list for each epoch, on the control thread
    rounds.py     runs each exchange exactly once among those members, and recovers when the list changes
    join/         brings a worker that is not a member up to date, and has it admitted

Tensors travel through connection.py, and everything else through the membership's control channel.
"""

from thinwire.elastic.group import ElasticGroup
from thinwire.elastic.join.state import Joinable
from thinwire.elastic.membership.view import Event
from thinwire.elastic.preemption import uninterrupted
from thinwire.elastic.rounds import DroppedError
from thinwire.elastic.sampler import ElasticSampler
from thinwire.elastic.witness import Witness

__all__ = [
    "DroppedError",
    "ElasticGroup",
    "ElasticSampler",
    "Event",
    "Joinable",
    "Witness",
    "uninterrupted",
]
