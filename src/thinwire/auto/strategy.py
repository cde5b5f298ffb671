"""A strategy: methods with their settings and reasons, as a table and as a JSON file."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinwire._utils.console import printable, table
from thinwire.auto.settings import DIMENSIONS, Config, in_order, method_name, read_methods, require_compatible
from thinwire.checkpoint.durable import write_atomically

FORMAT, VERSION = "thinwire strategy", 1
MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class RankGrid:
    """How the ranks are divided among the dimensions. The first of `order` has adjacent ranks."""

    data: int = 1
    zero: int = 1
    tensor: int = 1
    order: tuple[str, ...] = DIMENSIONS

    @property
    def world_size(self) -> int:
        return self.data * self.zero * self.tensor

    @property
    def readers(self) -> int:
        """The ranks that take different batches."""
        return self.data * self.zero

    def dims(self) -> list[list[str | int]]:
        return [[name, getattr(self, name)] for name in self.order if getattr(self, name) > 1]

    def stride(self, dimension: str) -> int:
        return math.prod(getattr(self, name) for name in self.order[: self.order.index(dimension)])

    def reader_of(self, rank: int) -> int:
        return rank // self.stride("data") % self.data * self.zero + rank // self.stride("zero") % self.zero


class Strategy:
    """The methods that `auto_accelerate` applies. Print it for the reason behind each.

    It iterates as `(name, config)` pairs. `name in strategy` and `strategy[name]` work as for a dict.

    Args:
        methods: a list of `name` or `(name, config)`.

    Attributes:
        reasons: why each method is there.
        dropped: the methods that were asked for but not applied, each with its reason.
        notes: what was measured and predicted, and advice.
        world_size: the number of ranks that it was applied to, or None. On another number, tensor and shard
            groups keep their size where it divides, and the number of replicas changes.

    Examples:
        >>> strategy = Strategy(["fsdp", ("amp_native", {"dtype": torch.bfloat16})])
        >>> list(strategy)
        [('amp_native', {'dtype': 'bf16'}), ('fsdp', {})]
    """

    def __init__(self, methods: Iterable[Any] = ()) -> None:
        self._methods = read_methods(methods)
        require_compatible(self._methods)
        self.reasons: dict[str, str] = {}
        self.dropped: dict[str, str] = {}
        self.notes: list[str] = []
        self.world_size: int | None = None

    def __iter__(self) -> Iterator[tuple[str, Config]]:
        return iter(self._methods.items())

    def __len__(self) -> int:
        return len(self._methods)

    def __contains__(self, name: object) -> bool:
        return method_name(name) in self._methods

    def __getitem__(self, name: str) -> Config:
        return self._methods[method_name(name)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strategy) and self._methods == other._methods

    def __repr__(self) -> str:
        return f"Strategy({list(self)})"

    def __str__(self) -> str:
        rows = [(name, _settings(config), self.reasons.get(name, "")) for name, config in self]
        rows += [(name, "(dropped)", reason) for name, reason in self.dropped.items()]
        lines = table(("method", "settings", "reason"), rows or [("(none)", "", "plain training")])
        return "\n".join([*lines, *([""] if self.notes else []), *map(printable, self.notes)])

    @property
    def layout(self) -> RankGrid:
        dims = dict(self._methods.get("parallel_mode", {}).get("dims", []))
        return RankGrid(**dims, order=tuple(dict.fromkeys([*dims, *DIMENSIONS])))

    def one_of(self, rivals: Iterable[str]) -> str | None:
        """Which of these methods it has, if any."""
        return next((name for name in rivals if name in self), None)

    def without(self, names: Collection[str]) -> "Strategy":
        return Strategy(method for method in self if method[0] not in names)

    def put(self, name: str, config: Config, reason: str | None = None) -> None:
        self._methods = in_order({**self._methods, name: config})
        if reason is not None:
            self.reasons[name] = reason

    def add_reason(self, name: str, fact: str) -> None:
        self.reasons[name] = f"{self.reasons.get(name, '')}; {fact}"

    def drop(self, name: str, reason: str) -> None:
        del self._methods[name]
        self.reasons.pop(name, None)
        self.dropped[name] = reason

    def to_json(self) -> str:
        def refuse(value: Any) -> None:
            raise ValueError(
                f"a strategy file holds no code, so it cannot hold {value!r}: use a name, or one of "
                "torch's own optimizers"
            )

        methods = [{"name": n, "config": config, "reason": self.reasons.get(n, "")} for n, config in self]
        record = {"format": FORMAT, "version": VERSION, "world_size": self.world_size, "methods": methods}
        return json.dumps({**record, "dropped": self.dropped, "notes": self.notes}, indent=2, default=refuse)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Strategy":
        record = json.loads(text)
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        if (version := record.get("version")) != VERSION:
            raise ValueError(f"it has version {version!r}, and this thinwire reads {VERSION}: upgrade")
        methods = _field(record, "methods", list, None)
        if not all(isinstance(entry, dict) and "name" in entry for entry in methods):
            raise ValueError('each of its "methods" needs a "name"')
        strategy = cls([(entry["name"], entry.get("config")) for entry in methods])
        strategy.reasons = {method_name(entry["name"]): str(entry.get("reason", "")) for entry in methods}
        strategy.dropped = {name: str(why) for name, why in _field(record, "dropped", dict, {}).items()}
        strategy.notes = list(map(str, _field(record, "notes", list, [])))
        strategy.world_size = _field(record, "world_size", int, 0) or None
        return strategy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON. An earlier file is replaced in one step, and never left half written."""
        path, text = Path(path).expanduser(), self.to_json()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lambda draft: draft.write_text(text + "\n", encoding="utf-8"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Strategy":
        """Reads a file from `save` or `save_strategy_to_file`. Any other raises `ValueError`."""
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        try:
            if len(content) > MAX_FILE_BYTES:
                raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
            if content.startswith(b"\x80"):
                raise ValueError("it is a pickle, which is never opened. Give its methods as a list instead")
            return cls.from_json(content)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is not a usable strategy file: {error}") from None


def _field(record: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    value = default if record.get(key) is None else record[key]
    if not isinstance(value, kind):
        raise ValueError(f'its "{key}" must be of type {kind.__name__}')
    return value


def _settings(config: Config) -> str:
    if "dims" in config:
        return " x ".join(f"{name} {size}" for name, size in config["dims"])
    return ", ".join(f"{key}={_brief(value)}" for key, value in config.items())


def _brief(value: Any) -> str:
    return "/".join(map(str, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
