"""The owner of a slice takes it from every member, and sends all of them the result.

That happens on the wire's thread as the values arrive, so results flow back while later slices still come in.
That thread needs the GIL, so while an owner's program holds it, the others' exchanges wait.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thinwire._utils.hashing import bytes_of
from thinwire.comm.reductions import reduction_from_json
from thinwire.comm.transport.wire import Bytes

# The first word of a label. The second is the slice's key.
VALUES, RULE, DROP, RESULT = "values", "rule", "drop", "result"
GATHER = "gather"  # the rule that gives each member the others' values. Any other is a reduction


@dataclass
class _Slice:
    values: dict[str, list[Bytes]] = field(default_factory=dict)
    rules: dict[str, Any] = field(default_factory=dict)


class Owner:
    """`send` takes a member, a label and data. A result's label has the lengths of its parts, or None."""

    def __init__(self, members: Sequence[str], send: Callable[[str, Any, Bytes], None]) -> None:
        self._members, self._send = members, send
        self._slices: dict[str, _Slice] = {}

    def take(self, member: str, kind: str, key: str, rule: Any, data: list[Bytes]) -> None:
        """The rule comes with the values, or after them."""
        held = self._slices.setdefault(key, _Slice())
        if kind == VALUES:
            held.values[member] = data
        if kind == DROP:
            del held.values[member]
        elif rule is not None:
            held.rules[member] = rule
        if not held.values or len(held.rules) == len(self._members):
            del self._slices[key]
            if held.values:
                self._answer(key, held)

    def _answer(self, key: str, held: _Slice) -> None:
        rows = [held.values[member] for member in self._members]
        lengths, rule = [sum(map(len, row)) for row in rows], held.rules[self._members[0]]
        if any(theirs != rule for theirs in held.rules.values()) or (
            rule != GATHER and len(set(lengths)) > 1
        ):
            for member in self._members:
                self._send(member, [RESULT, key, None], b"")
        elif rule == GATHER or not lengths[0]:
            whole, start = memoryview(b"".join(part for row in rows for part in row)), 0
            for rank, member in enumerate(self._members):
                others = b"".join([whole[:start], whole[(start := start + lengths[rank]) :]])
                self._send(member, [RESULT, key, [*lengths[:rank], 0, *lengths[rank + 1 :]]], others)
        else:
            values = torch.frombuffer(
                bytearray().join(part for row in rows for part in row), dtype=torch.uint8
            )
            result = bytes_of(reduction_from_json(*rule)(values.view(len(rows), -1))).numpy().tobytes()
            for member in self._members:
                self._send(member, [RESULT, key, [len(result)]], result)
