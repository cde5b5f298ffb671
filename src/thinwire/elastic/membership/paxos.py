"""Single-decree Paxos (Lamport, Paxos Made Simple), with no clock and no network of its own.

One instance chooses the member list that follows an epoch. Messages may be lost, repeated or late.
"""

from collections.abc import Callable, Collection
from typing import Any

Message = dict[str, Any]
_Ballot = tuple[int, str]  # the proposer's id keeps two from ever being equal


class Paxos:
    """One voter, as both proposer and acceptor.

    Attributes:
        chosen: the value, once a quorum has accepted this voter's ballot. It tells the others itself.
        accepted: the last ballot and value that it accepted. Some value may then be chosen already.
    """

    def __init__(self, id: str, is_quorum: Callable[[Collection[str]], bool]) -> None:
        self._id, self._is_quorum = id, is_quorum
        self.chosen: Any = None
        self.accepted: tuple[_Ballot, Any] | None = None
        self._promised: _Ballot = (0, "")
        self._highest_seen = 0
        self._ballot: _Ballot | None = None
        self._value: Any = None
        self._choose: Callable[[], Any] = lambda: None
        self._promises: dict[str, tuple[_Ballot, Any] | None] = {}
        self._acceptors: set[str] | None = None  # None until the second phase

    def propose(self, choose: Callable[[], Any]) -> Message:
        """Starts a new ballot. The result goes to every voter, this one included.

        `choose` gives the value, or None to drop the ballot. It is asked only once a quorum has promised,
        which may be long after, when what the proposer wanted at first is no longer right.
        """
        self._highest_seen += 1
        self._ballot, self._choose = (self._highest_seen, self._id), choose
        self._promises, self._acceptors = {}, None
        return {"phase": "prepare", "ballot": self._ballot}

    def receive(self, sender: str, message: Message) -> tuple[Message | None, Message | None]:
        """Returns a reply for the sender, and a message for every voter."""
        phase, ballot = message["phase"], _ballot_of(message["ballot"])
        self._highest_seen = max(self._highest_seen, ballot[0])
        if phase in ("prepare", "accept"):
            return self._answer(phase, ballot, message.get("value")), None
        if ballot != self._ballot:
            return None, None
        if phase == "promise" and self._acceptors is None:
            earlier = message["accepted"]
            self._promises[sender] = earlier and (_ballot_of(earlier[0]), earlier[1])
            if self._is_quorum(self._promises):
                candidates = [entry for entry in self._promises.values() if entry]
                self._value = max(candidates, key=lambda entry: entry[0])[1] if candidates else self._choose()
                if self._value is None:
                    self._ballot = None
                    return None, None
                self._acceptors = set()
                return None, {"phase": "accept", "ballot": ballot, "value": self._value}
        if phase == "accepted" and self._acceptors is not None:
            self._acceptors.add(sender)
            if self._is_quorum(self._acceptors):
                self.chosen = self._value
        return None, None

    def _answer(self, phase: str, ballot: _Ballot, value: Any) -> Message:
        if ballot < self._promised:
            return {"phase": "outbid", "ballot": self._promised}
        self._promised = ballot
        if phase == "prepare":
            return {"phase": "promise", "ballot": ballot, "accepted": self.accepted}
        self.accepted = (ballot, value)
        return {"phase": "accepted", "ballot": ballot}


def _ballot_of(pair: Any) -> _Ballot:
    number, proposer = pair  # JSON makes it a list
    return int(number), str(proposer)
