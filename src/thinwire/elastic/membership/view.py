"""The member list of one epoch, and who may decide the next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Member:
    """A process in the run. A restarted one is a new member, since it has forgotten its promises."""

    id: str
    address: str  # HOST:PORT, at which a new worker can join
    number: int = -1  # for people: a founder's rank, then counting up. A witness has none
    workers: int = 1  # of the machine that it votes for

    @property
    def is_witness(self) -> bool:
        return self.number < 0

    def __str__(self) -> str:
        name = "the witness" if self.is_witness else f"worker {self.number}"
        return f"{name} ({self.address})"


@dataclass(frozen=True)
class Event:
    """A change of members."""

    epoch: int
    kind: str  # "joined", "left" or "lost"
    member: Member
    reason: str = ""

    def __str__(self) -> str:
        if self.kind == "joined" and self.member.is_witness:  # a launcher starts one without being asked
            return f"{self.member} joined: it does not train, and helps to decide who the members are"
        verb = "was lost" if self.kind == "lost" else self.kind
        return f"{self.member} {verb}" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class View:
    run: str
    epoch: int
    members: tuple[Member, ...]  # oldest first
    witnesses: tuple[Member, ...] = ()
    numbered: int = 0  # how many workers have ever been members
    events: tuple[Event, ...] = ()  # that led here from the epoch before
    origin: str = ""  # the address at which the run began
    limits: Mapping[str, float] = field(default_factory=dict)
    shards: int = 1  # so many members in a row hold one replica, and come and go together
    founders: int = 1  # how many members began the run
    began: float = 0.0  # by the clock of rank 0
    unreachable: tuple[str, ...] = ()  # the ids of the voters that some other cannot dial
    founding_workers: int = 1  # for whom the founders voted

    @cached_property
    def voters(self) -> tuple[Member, ...]:
        return (*self.members, *self.witnesses)

    @cached_property
    def _voter_ids(self) -> frozenset[str]:
        return frozenset(voter.id for voter in self.voters)

    @property
    def replicas(self) -> list[tuple[Member, ...]]:
        return [
            self.members[start : start + self.shards] for start in range(0, len(self.members), self.shards)
        ]

    @property
    def reachable(self) -> list[str]:
        return [voter.id for voter in self.voters if voter.id not in self.unreachable]

    def owners_for(self, members: Sequence[Member]) -> list[str]:
        """Who owns the slices of an exchange among `members`: those of them that are reachable.

        Witnesses help only where they are needed. The holders of other shards do if nobody else is left.
        """
        ids, reachable = [member.id for member in members], self.reachable
        if len(ids) <= 2 or set(ids) <= set(reachable):
            return ids
        candidates = [*ids, *(witness.id for witness in self.witnesses)]
        return [id for id in candidates if id in reachable] or reachable or ids

    def rank_of(self, id: str) -> int | None:
        return next((rank for rank, member in enumerate(self.members) if member.id == id), None)

    def has_voter(self, id: str) -> bool:
        return id in self._voter_ids

    def is_quorum(self, ids: Collection[str]) -> bool:
        """More than half, or exactly half with the oldest member. Any two quorums share a voter."""
        twice = 2 * len(self._voter_ids.intersection(ids))
        return twice > len(self.voters) or (0 < twice == len(self.voters) and self.voters[0].id in ids)

    def repeats(self, other: "View") -> bool:
        """Whether this run was begun by founders that restarted while the `other` went on out of reach."""
        return self.origin == other.origin and (self.began, self.run) > (other.began, other.run)

    def successor(
        self,
        departures: Mapping[str, tuple[str, str]],
        joiners: Sequence[Member] = (),
        witnesses: Sequence[Member] = (),
        unreachable: Collection[str] = (),
    ) -> "View":
        """`departures` gives the kind and the reason for each id that goes."""
        epoch, departures = self.epoch + 1, dict(departures)
        for replica in self.replicas:
            if first := next((member for member in replica if member.id in departures), None):
                kind, reason = departures[first.id]
                for member in replica:
                    departures.setdefault(
                        member.id, (kind, reason and f"it shares a replica with worker {first.number}")
                    )
        numbered = [replace(new, number=self.numbered + i) for i, new in enumerate(joiners)]
        gone = [(voter, *departures[voter.id]) for voter in self.voters if voter.id in departures]
        return replace(
            self,
            epoch=epoch,
            members=(*(member for member in self.members if member.id not in departures), *numbered),
            witnesses=(*(witness for witness in self.witnesses if witness.id not in departures), *witnesses),
            numbered=self.numbered + len(joiners),
            unreachable=tuple(sorted(set(unreachable) - departures.keys())),
            events=(
                *(Event(epoch, kind, voter, reason) for voter, kind, reason in gone),
                *(Event(epoch, "joined", new) for new in (*numbered, *witnesses)),
            ),
        )

    def to_json(self) -> dict[str, Any]:
        tree = {each.name: getattr(self, each.name) for each in fields(self)}
        return tree | {  # `asdict` takes twenty times as long
            "members": list(map(vars, self.members)),
            "witnesses": list(map(vars, self.witnesses)),
            "events": [{**vars(event), "member": vars(event.member)} for event in self.events],
        }

    @classmethod
    def from_json(cls, tree: dict[str, Any]) -> "View":
        return replace(
            cls(**tree),
            members=tuple(Member(**member) for member in tree["members"]),
            witnesses=tuple(Member(**witness) for witness in tree["witnesses"]),
            unreachable=tuple(tree.get("unreachable", ())),
            events=tuple(Event(**{**event, "member": Member(**event["member"])}) for event in tree["events"]),
        )
