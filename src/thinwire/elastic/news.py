"""What a machine's first worker tells the others of the run, and what they tell it of their work."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from thinwire.elastic.member import MemberGroup
from thinwire.elastic.membership.view import Event, Member

_TOLD = (
    *("rank", "is_member", "address", "planned_workers"),
    *("lineage", "bytes_sent", "seconds_waited"),
)


class News:
    """Rides on whatever the first worker tells the others, so all see the same at the end of each call.

    Attributes:
        member: on the first worker, once the run has begun.
        standing: that `member`, or on the others a copy of its attributes.
        events: the changes of members that have been told, until the program takes them.
    """

    def __init__(self) -> None:
        self.member: MemberGroup | None = None
        self.standing: Any = None
        self.events: list[Event] = []

    def make(self) -> dict[str, Any] | None:
        if (member := self.member) is None:
            return None
        self.events += (events := member.take_events())
        told = {name: getattr(member, name) for name in _TOLD}
        return {**told, "members": list(map(vars, member.members)), "events": list(map(asdict, events))}

    def take(self, news: dict[str, Any] | None) -> None:
        if news is not None:
            self.events += [Event(**each | {"member": Member(**each["member"])}) for each in news["events"]]
            self.standing = SimpleNamespace(**news | {"members": [Member(**m) for m in news["members"]]})


class Work:
    """One worker's figures for `thinwire status`. They wait for its next step, and so cost no collective.

    Attributes:
        drawn: the samples that a sampler has dealt it. They count unless the program gives its own number.
        batch_size: of the sampler, if there is one.
        counter: a weak reference to the optimizer, if its steps count the samples of all members.
        optimizer: a weak reference to the last one that was given this group.
        last_step: of the sampler. That optimizer's steps stay there while a loader empties its queue.
        calls_past_end: of `step()`, for batches that a loader fetched before a sampler ended the run.
    """

    def __init__(self) -> None:
        self.drawn, self._is_counted_by_program = 0, False
        self.batch_size: int | None = None
        self.last_step: int | None = None
        self.counter: Callable[[], Any] = lambda: None
        self.optimizer: Callable[[], Any] = lambda: None
        self.calls_past_end = 0
        self._loss: float | Tensor | None = None
        self._copied: torch.cuda.Event | None = None  # for a loss that is on its way from a GPU
        self._samples: int | None = None

    def note(self, loss: float | Tensor | None, samples: int | None) -> None:
        if loss is not None:
            if isinstance(loss, Tensor) and loss.numel() != 1:
                raise ValueError(f"loss must be one number, not a tensor of shape {tuple(loss.shape)}")
            if not (isinstance(loss, Tensor) and loss.is_cuda):
                self._loss, self._copied = loss.detach() if isinstance(loss, Tensor) else float(loss), None
            elif self._copied is None:  # the newest loss may never be ready, so an older one keeps its place
                self._loss = loss.detach().to("cpu", non_blocking=True)
                self._copied = torch.cuda.current_stream(loss.device).record_event()
        if samples is not None:
            self._samples, self._is_counted_by_program = int(samples), True

    def take(self) -> tuple[float | None, int | None]:
        """The loss and the samples since the last call. A loss that a GPU has yet to give comes later."""
        loss, samples = None, self._samples if self._is_counted_by_program else self.drawn or None
        if self._copied is None or self._copied.query():
            loss, self._loss, self._copied = self._loss, None, None
        self._samples, self.drawn = None, 0
        return None if loss is None else float(loss), samples

    @staticmethod
    def combine(everyones: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """A machine's mean loss and total of samples, from what each of its workers has taken."""
        losses, samples = ([n for n in column if n is not None] for column in zip(*everyones, strict=True))
        return {"loss": sum(losses) / len(losses) if losses else None, "samples": sum(samples) or None}
