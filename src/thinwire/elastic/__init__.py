"""A group whose members may die, freeze, leave and join. docs/failures.md has the model and the protocol."""

from thinwire.elastic.group import ElasticGroup
from thinwire.elastic.join.messages import Replicated
from thinwire.elastic.membership.view import Event, Member
from thinwire.elastic.preemption import uninterrupted
from thinwire.elastic.rounds import DroppedError
from thinwire.elastic.sampler import ElasticSampler
from thinwire.elastic.witness import Witness

__all__ = [
    "DroppedError",
    "ElasticGroup",
    "ElasticSampler",
    "Event",
    "Member",
    "Replicated",
    "Witness",
    "uninterrupted",
]
