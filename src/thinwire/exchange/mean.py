"""A weighted mean of the members' values, with the same bits on all of them.

All-to-all gives each member one N-th of everyone's encoded values. It takes their mean, encodes that,
and relays it to all: 2(N-1)/N encodings leave each member. A pair, and any number whose codec has no
relay, swap whole encodings in one hop instead, and each takes the whole mean.

In a group that has owners, these take a dense mean. The slices of a compressed one stay with the members,
since what its second encoding loses must go back into their own values. The owners then pass them on.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire._utils.memory import empty_like, zeros
from thinwire.comm import Group, Pending
from thinwire.comm.reductions import Reducing, WeightedMean, weighted_mean
from thinwire.exchange.codec import Codec, Dense
from thinwire.exchange.header import Activity, Header, require_one_activity
from thinwire.exchange.slices import EqualSlices, Slices


def roll_call(group: Group, activity: Activity) -> None:
    """Raises on all members, where they would hang, unless all have come for `activity`."""
    require_one_activity(swap_headers(group, Header(activity)))


def swap_headers(group: Group, header: Header) -> list[Header]:
    """For a member that has no values. It also completes the collectives of any that begin a `Mean`."""
    headers = _read(_gather(group, header), header)
    _answer_blank(group, headers)
    return headers


class Encoded(NamedTuple):
    """A mean in as few bytes as it took to send: the encodings that it is made of, and their weights."""

    rows: Tensor
    weights: list[float]

    def decode(self, codec: Codec, length: int) -> Tensor:
        return _mean_of(codec, self.rows, self.weights, {}).flatten()[:length]


class Mean:
    """One exchange, which changes no state. Training may go on between its calls.

    All members call `headers`, and then either `withdraw`, or `relay` and `result`. All of these can be
    called again at no cost.

    Args:
        values: flat fp32, a whole number of the codec's chunks. They must not change meanwhile.
        is_eager: sends the values at once. If not, they wait for `relay`, by when the headers have shown
            that all have the same size.
        gain: on the mean, as it is encoded for a second hop. An encoding falls short of what it stands for.
        slices: makes them, if they are not to be equal. If they are silent, `values` must be zeros.
        owed: the last round's `error`. With it, this member adds that and its own values to the mean of its
            slice as they are, with no first encoding. Without it, the next `values` are to have the error.

    Attributes:
        span: of the values whose mean this member takes, if there is a second hop.
        unsent: what encoding took from this member's values, if the codec keeps that apart.
        error: what is owed to the next round, if the codec has error feedback.
    """

    def __init__(
        self,
        group: Group,
        codec: Codec,
        values: Tensor,
        header: Header,
        *,
        is_eager: bool,
        gain: float = 1.0,
        owed: Tensor | None = None,
        slices: Callable[..., Slices] = EqualSlices,
    ) -> None:
        self.group, self._codec, self._device, self._length = group, codec, values.device, len(values)
        self._is_delegated = group.has_owners and isinstance(codec, Dense)
        is_relayed = codec.relay and group.size > 2 and not self._is_delegated
        self._gain, self._header = gain, header
        self._owed, chunks = owed, values.view(-1, codec.chunk)
        self._slices = slices(group, len(chunks), is_relayed=is_relayed)
        is_silent = self._slices.is_silent
        encoded = codec.encode(chunks[:1])[:0] if is_silent else codec.encode(chunks)  # for its width alone

        def lost() -> Tensor:
            return zeros(len(values), values.device) if is_silent else codec.lost(values, encoded)

        self.span = slice(self._slices.span.start * codec.chunk, self._slices.span.stop * codec.chunk)
        self.unsent: Tensor | None = None
        self.error: Tensor | None = None
        if codec.keep_unsent:
            self.unsent = lost()
            self.error = zeros(len(values), values.device) if codec.error_decay and is_relayed else None
        elif codec.error_decay:
            self.error = lost()
        self._own: Tensor | None = None
        if owed is not None and is_relayed and self.unsent is not None:
            self._own, self.unsent[self.span] = values[self.span], 0
        if padding := self._slices.padding:
            encoded = torch.cat([encoded, codec.encode(values.new_zeros(padding, codec.chunk))])
        self._values = encoded
        self._is_withdrawn = False
        sends_now = is_eager and not self._is_delegated
        if sends_now:
            behind = self._slices.bytes_for_each(encoded)
            header = replace(header, bytes_behind=behind, is_whole_behind=not is_relayed)
        self._pending_headers = _gather(group, header)
        self._first_hop = self._slices.send(encoded) if sends_now else None
        self._with_owners: Reducing | None = None
        if is_eager and self._is_delegated:
            self._with_owners = group.reduce(values, None)
        self._headers: list[Header] | None = None
        self._last_hop: Pending | None = None
        self._result: Tensor | None = None
        self._encoded: Callable[[], Encoded] | None = None

    def headers(self) -> list[Header]:
        if self._headers is None:
            self._headers = _read(self._pending_headers, self._header)
        return self._headers

    def withdraw(self) -> None:
        """Leaves no collective half done, so that the group can be used again."""
        if not self._is_withdrawn:
            self._is_withdrawn = True
            if self._with_owners is not None:
                self._with_owners.decide(None)
            elif self._first_hop is None:
                _answer_blank(self.group, self.headers())
            else:
                self._slices.drop()

    def relay(self, weights: Sequence[float], *, consensus: bool) -> None:
        """Waits for the first hop, and starts the second. `weights` are by rank, and equal on all members."""
        if self._last_hop is not None:
            return
        if self._is_delegated:
            self._last_hop = self._delegate(WeightedMean(list(weights), consensus))
            return
        self._first_hop = self._first_hop or self._slices.send(self._values)  # kept, in case of Ctrl-C
        rows, codec = self._first_hop().to(self._device), self._codec
        exact = {} if self._own is None else {self.group.rank: self._own_chunks(self._own)}

        def mean() -> Tensor:  # it must not hold `self`, or the tensors would wait for the garbage collector
            if not consensus:
                return _mean_of(codec, rows, weights, exact)
            return weighted_mean(
                lambda rank: exact[rank] if rank in exact else codec.decode(rows[rank]),
                weights,
                consensus=True,
            )

        if not self._slices.is_relayed:
            self._last_hop, self._encoded = mean, lambda: Encoded(rows, list(weights))
            return
        encoded = self._reply(mean(), weights) if self._slices.span else rows[0]
        pending, device = self._slices.gather(encoded), self._device
        self._last_hop = lambda: codec.decode(pending().to(device))
        self._encoded = lambda: Encoded(pending()[None], [1.0])

    def encoded_result(self) -> Encoded:
        """`result` as it came. Not under `consensus`."""
        assert self._encoded is not None
        return self._encoded()

    def result(self) -> Tensor:
        assert self._last_hop is not None
        if self._result is None:
            self._result = self._last_hop().flatten()[: self._length]
        return self._result

    def _own_chunks(self, own: Tensor) -> Tensor:
        if missing := self.span.stop - self.span.start - len(own):  # the last slices may be short
            own = torch.nn.functional.pad(own, (0, missing))
        return own.view(-1, self._codec.chunk)

    def _reply(self, own: Tensor, weights: Sequence[float]) -> Tensor:
        """Encodes the mean of this member's slice."""
        codec = self._codec
        if self._owed is not None:
            owed = self._owed[self.span]
            own.view(-1)[: len(owed)] += owed
        encoded = codec.encode(own if self._gain == 1 else torch.mul(own, self._gain, out=empty_like(own)))
        if self.error is not None:
            # Among our own values it would be divided by their number.
            factor = sum(map(bool, weights)) if self._owed is None else 1
            error, lost = self.error[self.span], codec.lost(own.view(-1), encoded)
            error += lost[: len(error)].mul_(factor)
        return encoded

    def _delegate(self, mean: WeightedMean) -> Pending:
        if (reducing := self._with_owners) is None:
            reducing = self.group.reduce(self._values, mean)
        else:
            reducing.decide(mean)
        device = self._device
        return lambda: reducing().view(torch.float32).to(device)


def _mean_of(codec: Codec, rows: Tensor, weights: Sequence[float], exact: dict[int, Tensor]) -> Tensor:
    """The bits of `weighted_mean`, decoded term by term. `exact` has values in place of some ranks' rows."""
    total = None
    for rank, weight in enumerate(weights):
        if weight and rank in exact:
            total = Dense().add_decoded(total, exact[rank], weight)
        elif weight:
            total = codec.add_decoded(total, rows[rank], weight)
    assert total is not None
    return total


def _gather(group: Group, header: Header) -> Pending:
    return group.all_gather(header.encode(group.device, members=group.size))


def _read(pending: Pending, own: Header) -> list[Header]:
    rows = pending().cpu()
    return [Header.decode(row, len(own.rider), members=len(rows)) for row in rows]


def _answer_blank(group: Group, headers: list[Header]) -> None:
    """Those who did not wait are in a collective already, which only one of the same size can end."""
    if size := max(header.bytes_behind for header in headers):
        blank = torch.zeros(size, dtype=torch.uint8, device=group.device)
        is_whole = any(header.is_whole_behind for header in headers)
        (group.all_gather(blank) if is_whole else group.all_to_all(blank.expand(group.size, size)))()
