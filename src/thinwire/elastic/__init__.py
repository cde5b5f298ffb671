"""A group whose members may die, freeze, leave and join. docs/explanation/failures.md has the model.

`ElasticGroup`, in group.py, is what each worker sees. Only the first worker of a machine has a `MemberGroup`,
and workers.py lets the others take part through it. That class, in member.py, is built from three parts,
each of which uses only those above it:

    membership/   agrees with the other processes on a member list for each epoch
    rounds.py     runs each exchange exactly once among those members, and recovers when the list changes
    join/         brings a worker that is not a member up to date, and has it admitted

Beneath them, network/ carries messages and tensors, and runtime.py has the clock, the threads and the wire.
The rest takes those only from there, so that tests/elastic/simulation can replace them. dealing/ decides who
draws which examples.

An epoch is the time for which one member list holds. A round is one exchange among its members, such as a
step or a save. While all members are reachable, a round is an all-to-all. Otherwise the reachable members and
witnesses own its slices: everyone sends each slice to its owner, and gets the result back.
"""

from thinwire.elastic.group import ElasticGroup
from thinwire.elastic.inquiry import inquire
from thinwire.elastic.join.state import Joinable
from thinwire.elastic.member import MemberGroup, Parties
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
    "MemberGroup",
    "Parties",
    "Witness",
    "inquire",
    "uninterrupted",
]
