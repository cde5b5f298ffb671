"""Which member takes the mean of which chunks, and how encodings travel there and back."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from thinwire.comm import Group, Pending


class Slices(Protocol):
    """Of one exchange.

    Attributes:
        is_relayed: whether there is a second hop. If not, each member takes the mean of the whole.
        span: the chunks of this member's slice, if there is. It may reach past the last.
        padding: the chunks that an encoding needs after the last.
        is_silent: this member sends no values, so its encoding needs no chunks.
    """

    is_relayed: bool
    span: range
    padding: int
    is_silent: bool

    def bytes_for_each(self, encoded: Tensor) -> int:
        """For members that have to answer blank."""

    def send(self, encoded: Tensor) -> Pending:
        """The result has each member's encoding of our slice."""

    def drop(self) -> None:
        """Waits for what `send` has begun, which may not be for the same fragment on all members."""

    def gather(self, reply: Tensor) -> Pending:
        """The replies of all slices, in the order of their chunks."""


class EqualSlices:
    """Any group can carry these."""

    def __init__(self, group: Group, chunks: int, *, is_relayed: bool) -> None:
        self._group, self.is_relayed, self.is_silent = group, is_relayed, False
        self._count = group.size if is_relayed else 1
        share = -(-chunks // self._count)
        self.span = range(group.rank * share, (group.rank + 1) * share) if is_relayed else range(0)
        self.padding = -chunks % self._count

    def bytes_for_each(self, encoded: Tensor) -> int:
        return encoded.nbytes // self._count

    def send(self, encoded: Tensor) -> Pending:
        if self.is_relayed:
            self._rows = self._group.all_to_all(encoded.unflatten(0, (self._count, -1)))
        else:
            self._rows = self._group.all_gather(encoded)
        return self._rows

    def drop(self) -> None:
        self._rows()

    def gather(self, reply: Tensor) -> Pending:
        pending = self._group.all_gather(reply)
        return lambda: pending().flatten(end_dim=1)


class Sent(NamedTuple):
    """The chunks that a member sends: every `stride`-th from `first` on, or with a stride of 0 none."""

    first: int = 0
    stride: int = 1

    def among(self, span: range) -> slice:
        """Their places in `span`."""
        return slice((self.first - span.start) % self.stride, None, self.stride) if self.stride else slice(0)


class UnequalSlices:
    """In an elastic group. Chunks that a member does not send count as zeros.

    Args:
        shares: by rank, and the same on all members. They are equal if they are not for this group.
    """

    def __init__(
        self, group: Group, chunks: int, *, is_relayed: bool, shares: Sequence[float], sent: Sent
    ) -> None:
        self._group, self.is_relayed, self._sent, self.padding = group, is_relayed, sent, 0
        totals = [0, *itertools.accumulate(shares if len(shares) == group.size else [1] * group.size)]
        ends = itertools.pairwise(round(chunks * total / totals[-1]) for total in totals)
        self._spans = [range(*pair) if is_relayed else range(chunks) for pair in ends]
        self.span, self.is_silent = self._spans[group.rank], not sent.stride

    def bytes_for_each(self, encoded: Tensor) -> int:
        return 0  # no call but a flight ever meets one

    def send(self, encoded: Tensor) -> Pending:
        encoded, label = encoded.cpu(), torch.tensor(self._sent, dtype=torch.uint8, device="cpu")
        parts = [encoded[span.start : span.stop][self._sent.among(span)].flatten() for span in self._spans]
        pending = self._parts = self._group.swap([torch.cat([label, part]) for part in parts])

        def finish() -> Tensor:
            rows = encoded.new_zeros(self._group.size, len(self.span), encoded.shape[1])
            for row, part in zip(rows, pending(), strict=True):
                row[Sent(*part[:2].tolist()).among(self.span)] = part[2:].view(-1, row.shape[1])
            return rows

        return finish

    def drop(self) -> None:
        self._parts()

    def gather(self, reply: Tensor) -> Pending:
        reply, width = reply.cpu(), reply.shape[1]
        pending = self._group.gather_unequal(reply.flatten(), [len(span) * width for span in self._spans])
        return lambda: pending().view(-1, width)
