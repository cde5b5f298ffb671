"""The few words that go with each worker's part of an exchange, so that no disagreement goes unseen."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum

import torch
from torch import Tensor

from thinwire._utils.tensors import upload
from thinwire.comm import require_same_activity
from thinwire.kernels import WORD_BITS, words_for

WIRE_VERSION = 7
LEAST_TO_JUDGE = 3  # members. Of two that disagree, either may be right
_REPORT_BYTES = 152
_FIELDS = struct.Struct("<5Qdq")
_STANDING = 4  # its word

Flag = bool | Tensor
"""A tensor stays on its GPU, where reading it would make the host wait."""


class Activity(StrEnum):
    """The call that a worker is in. Outside a step it sends no values, or blank ones."""

    STEP = "optimizer.step()"
    SYNC = "optimizer.sync()"
    SAVE = "thinwire.save()"
    LOAD = "thinwire.load()"
    FINISH = "the end of training"
    AGREE = "a step after changing its state"


_ACTIVITIES = list(Activity)


class Standing(IntEnum):
    """Whether a worker's values are to count. If several apply, the highest stands."""

    SOUND = 0
    ABSENT = 1  # it has only just joined, or started anew
    ANOMALOUS = 2
    NON_FINITE = 3
    OUTDATED = 4  # its gradients changed after an overlapped backward pass
    CHANGED = 5  # its parameters are no longer those that the workers agreed on
    FAULTY = 6  # it is out of line. No header says so: it follows from all members' reports


@dataclass(frozen=True)
class Header:
    """The first four fields must be equal on all workers."""

    activity: Activity
    step: int = 0
    settings_hash: int = 0
    state_hash: int = 0  # of the shared state, or 0 on the steps between checks
    standing: Standing = Standing.SOUND
    norm: float = 0.0  # of the values of a mean
    bytes_behind: int = 0  # for each member, if those were sent without waiting for the headers
    is_whole_behind: bool = False  # all members are sent the same
    has_gradient: int = 0  # in a vote, bit i is for parameter i
    rider: tuple[
        float, ...
    ] = ()  # in the background, what else the workers tell each other. Equally long on all
    report: bytes = b""  # on its gradients. It is sent only among LEAST_TO_JUDGE members or more

    @staticmethod
    def words(parameters: int, members: int = 1) -> int:
        return (_FIELDS.size + _report_bytes(members)) // 8 + words_for(parameters)

    def encode(
        self,
        device: torch.device,
        parameters: int = 0,
        unless: Sequence[tuple[Flag, Standing]] = (),
        members: int = 1,
    ) -> Tensor:
        """`unless` has flags, each with the standing that a false one gives, from low to high."""
        on_device = [(flag, worse) for flag, worse in unless if isinstance(flag, Tensor) and not flag.is_cpu]
        on_host = (worse for flag, worse in unless if getattr(flag, "is_cpu", True) and not flag)
        standing = max([self.standing, *on_host])
        equal = (_ACTIVITIES.index(self.activity), self.step, self.settings_hash, self.state_hash)
        packed = _FIELDS.pack(
            *equal, standing, self.norm, -self.bytes_behind if self.is_whole_behind else self.bytes_behind
        )
        packed += struct.pack(f"{_report_bytes(members)}s", self.report)
        packed += self.has_gradient.to_bytes(words_for(parameters) * WORD_BITS // 8, "little")
        packed += struct.pack(f"<{len(self.rider)}d", *self.rider)
        words = upload(torch.frombuffer(bytearray(packed), dtype=torch.int64), device)
        for flag, worse in on_device:
            words[_STANDING].masked_fill_(flag.to(device).logical_not(), int(max(standing, worse)))
        return words

    @classmethod
    def decode(cls, words: Tensor, rider_length: int = 0, members: int = 1) -> "Header":
        packed, rider = (
            words[: len(words) - rider_length].numpy().tobytes(),
            words[len(words) - rider_length :],
        )
        activity, step, settings, state, standing, norm, behind = _FIELDS.unpack_from(packed)
        end = _FIELDS.size + _report_bytes(members)
        report, bitmap = packed[_FIELDS.size : end], int.from_bytes(packed[end:], "little")
        numbers = tuple(rider.view(torch.float64).tolist()) if rider_length else ()
        equal = _ACTIVITIES[activity], step, settings, state
        return cls(*equal, Standing(standing), norm, abs(behind), behind < 0, bitmap, numbers, report)


def _report_bytes(members: int) -> int:
    return _REPORT_BYTES if members >= LEAST_TO_JUDGE else 0


def require_one_activity(headers: Sequence[Header]) -> None:
    require_same_activity([header.activity for header in headers])
