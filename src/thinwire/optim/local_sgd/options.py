"""LocalSGD's settings, and the schedule that follows from them."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from thinwire.exchange.codec import Codec, Dense, Quantized
from thinwire.exchange.top_k import TopK

_CODECS: dict[str | None, Codec] = {
    None: Dense(),
    "int8": Quantized(bits=8),
    "int4": Quantized(bits=4),
    "sparse": TopK(),
}
_LEAST = {"sync_interval": 1, "warmup_steps": 0, "fragments": 1, "delay": 0, "max_skips": 1}


@dataclass(frozen=True)
class LocalOptions:
    """See `LocalSGD`. All must be equal on all workers."""

    sync_interval: int  # under `bits`, it is unused, as are compress, fragments and delay
    warmup_steps: int
    compress: Codec
    fragments: int
    delay: int
    clip_pseudo_grad: float | None
    norm_temperature: float | None
    skip_anomaly: bool
    sign_consensus: bool
    max_skips: int
    bits: float | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if not isinstance(count := getattr(self, name), int) or isinstance(count, bool) or count < least:
                raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}")
        for name in ("clip_pseudo_grad", "norm_temperature"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a positive number or None, not {value!r}")
        if self.fragments > self.sync_interval:
            raise ValueError(
                f"fragments={self.fragments} cannot take turns in sync_interval={self.sync_interval} steps"
            )
        if self.delay > (most := self.sync_interval // self.fragments):
            raise ValueError(
                f"delay must be at most sync_interval // fragments, which is {most}, not {self.delay}: "
                "a transfer ends before the next one begins"
            )

    @property
    def is_auto(self) -> bool:
        return self.bits == "auto"

    @property
    def in_background(self) -> bool:
        return self.bits is not None or self.delay > 0

    def facts(self) -> dict[str, Any]:
        return {**vars(self), "compress": repr(self.compress)}

    def fragment_due(self, step: int) -> int | None:
        """The fragment that is sent after `step`, counted from 1. The last one's turn ends each interval."""
        phase = (step - self.warmup_steps - 1) % self.sync_interval + 1
        turns = [(fragment + 1) * self.sync_interval // self.fragments for fragment in range(self.fragments)]
        return turns.index(phase) if phase in turns else None


def interval_for(sync_interval: int | None, bits: Any, chosen: dict[str, bool]) -> int:
    """Checks `bits`. `chosen` tells which of the options that it replaces were given."""
    if bits is None:
        if sync_interval is None:
            raise TypeError('LocalSGD needs sync_interval, or bits="auto" to follow the link')
        return sync_interval
    is_number = isinstance(bits, int | float) and not isinstance(bits, bool)
    if not (0 < bits < math.inf if is_number else bits == "auto"):
        raise ValueError(
            f'bits must be "auto" or a positive number, for each parameter and step, not {bits!r}'
        )
    given = {"sync_interval": sync_interval is not None, **chosen}
    if name := next((name for name, is_given in given.items() if is_given), None):
        raise ValueError(
            f"bits cannot go with {name}: it chooses the schedule, the encoding and the outer step"
        )
    return 1


def anchor_device(offload: Any, bits: Any) -> torch.device | None:
    """None is beside the parameters. Workers may differ in this, so it is not among the options."""
    if not isinstance(offload, bool | None):
        raise ValueError(f"offload must be True or False, not {offload!r}")
    if offload and bits is None:
        raise ValueError(
            "offload=True needs bits: with sync_interval, the anchors stay beside the parameters"
        )
    return None if bits is None or offload is False else torch.device("cpu")


def codec_for(compress: Any) -> Codec:
    if isinstance(compress, Codec):
        return compress
    if not isinstance(compress, str | None) or compress not in _CODECS:
        raise ValueError(
            'compress must be None, "int8", "int4", "sparse", a thinwire.Quantized or a thinwire.TopK, '
            f"not {compress!r}"
        )
    return _CODECS[compress]
