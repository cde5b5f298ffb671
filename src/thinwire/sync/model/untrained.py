"""Keeps the replicas equal in those tensors of the model that an optimizer does not train."""

import gc
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire._utils.hashing import hash_tensors
from thinwire._utils.step_hooks import call_before_steps
from thinwire.comm import Group, SoloGroup, describe_tensor, equalize
from thinwire.comm.agreement import is_local, kept_local
from thinwire.comm.parts import named_parts, parts_of
from thinwire.comm.shards import is_sharded
from thinwire.elastic import ElasticGroup
from thinwire.errors import MismatchError, warn
from thinwire.sync.model.copies import twins_in
from thinwire.sync.model.modules import Model

logger = logging.getLogger(__name__)

CHECKED_BYTES = 2**28  # at one check. The tensors of a larger frozen base take turns
_DOUBTS = 3  # steps after which a loop is taken to even out the weights by itself
_UNAVERAGED = (
    "{kind} steps {name} with each worker's own gradient, so the replicas would drift apart. Give all the "
    "model's parameters to thinwire's optimizer: Muon(model) looks after embeddings, head and vectors too. "
    "Or average those gradients before {kind} steps. If each worker is meant to have its own {name}, say so "
    "with thinwire.keep_local(module)."
)
_known: "weakref.WeakSet[Remainder]" = weakref.WeakSet()
_lock = threading.Lock()  # workers may be threads of one process


class _Place(NamedTuple):
    """Where a tensor is. `to()` and `load_state_dict()` may put another there."""

    name: str
    module: "weakref.ref[nn.Module]"
    attribute: str
    is_buffer: bool

    @property
    def tensor(self) -> Any:
        table = getattr(self.module(), "_buffers" if self.is_buffer else "_parameters", {})
        return table[self.attribute] if self.attribute in table else None  # noqa: SIM401 (TorchScript's)

    @property
    def is_saved(self) -> bool:
        return self.attribute not in getattr(self.module(), "_non_persistent_buffers_set", ())


class _Report(NamedTuple):
    """One worker's word on one tensor."""

    form: str
    is_own: bool = False  # a buffer that follows this worker's batches
    value: int | None = None  # the hash of a buffer, unless it is a norm layer's
    gradient: int | None = None  # the hash of one that no optimizer has used yet
    stepped: list[Any] | None = None  # the optimizer that first stepped it, and the hash of that gradient
    is_twin: bool = False  # the loop may keep an average there, on one worker or of each worker's weights


class Remainder:
    """Frozen parameters, those outside the optimizer, and buffers that the forward pass leaves alone.

    Left out are what `keep_local` has marked, and what another of thinwire's optimizers looks after.

    Attributes:
        watched: the keys of those that the members have made equal.
    """

    def __init__(self, optimizer: Optimizer, model: Model) -> None:
        self.watched: list[str] = []
        self._optimizer, self._model = weakref.ref(optimizer), model
        self._agreed_at: int | None = None
        self._has_met = False
        self._growing: set[str] = set()  # the keys of buffers that began empty
        self._twins: set[str] = set()  # the keys of those that were made equal once, and then left alone
        self._places: dict[str, _Place] = {}
        self._buffer_hashes: dict[str, int] = {}  # of those that have not been seen to change
        # Of parameters that other optimizers step, by id. Those cleared are not looked at again.
        self._stepped: dict[int, list[Any]] = {}
        self._unaveraged: dict[int, int | None] = {}
        self._cleared: set[int] = set()
        self._doubts: Counter[int] = Counter()
        self._pending: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[Any]]]
        self._pending = weakref.WeakKeyDictionary()
        with _lock:
            others = list(_known)
            _known.add(self)
        own = set(map(id, model.params))
        for other in others:
            if any(id(place.tensor) in own for place in other._places.values()):
                other._agreed_at = None
        self.note_buffers()
        call_before_steps(self._before_step_of)

    @property
    def is_agreed(self) -> bool:
        return self._agreed_at == self._model.changes

    def note_buffers(self) -> None:
        """Those that have other values by the next agreement follow each worker's own batches."""
        if isinstance(self._group_argument, SoloGroup):
            return
        # What a resumed worker has loaded is its own, although no batch has changed it yet.
        is_resumed = getattr(self._optimizer(), "steps", 0) > 0
        buffers = {key: at for key, at in self._survey().items() if at.is_buffer}
        self._buffer_hashes = {
            key: _hash(at.tensor)
            for key, at in buffers.items()
            if key in self.watched or not (self._has_met or (is_resumed and at.is_saved))
        }
        self._growing |= {key for key, at in buffers.items() if _is_empty(at.tensor)}

    def agree(self, group: Group, topic: str, frozen: Sequence[Tensor]) -> None:
        """Makes them equal, or raises on all members. `frozen` are the optimizer's that no member trains."""
        self._meet()
        self._places = self._survey()
        twins = self._find_twins(frozen)
        tensors = {**self._own(frozen), **{key: place.tensor for key, place in self._places.items()}}
        hashes = {key: _hash(tensors[key]) for key, place in self._places.items() if place.is_buffer}
        own = {key: self._report(key, tensor, hashes.get(key), twins) for key, tensor in tensors.items()}
        everyone = group.share(topic, own)
        reports = {
            key: [_Report(*theirs[key]) for theirs in everyone]
            for key in sorted(own)
            if all(key in theirs for theirs in everyone)
        }
        doubted = self._refuse_unaveraged(group, topic, reports, tensors)
        watched = [key for key, rows in reports.items() if self._is_shared(key, rows, tensors[key])]
        names = list(map(self._name, watched))
        # A backward pass may be pending, as a generator's is at the step of its discriminator.
        parts = tuple(part for key in watched for part in parts_of(tensors[key]) if not part.is_inference())
        with torch.autograd._unsafe_preserve_version_counter(parts):
            copied = equalize(group, topic, [tensors[key] for key in watched], names=names) if watched else []
        if copied and group.rank == 0:
            logger.warning(
                "%d tensors that the optimizer does not train differed between workers, such as %s: all now "
                "hold those of worker 0. thinwire.keep_local(module) lets each worker keep its own",
                len(copied),
                names[copied[0]],
            )
        hashes |= {key: _hash(tensors[key]) for index in copied if (key := watched[index]) in hashes}
        # Adam's first steps are little more than signs, so equal weights prove nothing yet.
        self._doubts.update(doubted)
        self._cleared |= {key for key in self._stepped if key not in doubted or self._doubts[key] > _DOUBTS}
        self._unaveraged = {
            id(tensors[key]): own[key].gradient
            for key in watched
            if len({row.gradient for row in reports[key]}) > 1
        }
        self._buffer_hashes = {key: hashes[key] for key in watched if key in hashes}
        self._twins = {key for key, rows in reports.items() if all(row.is_twin for row in rows)}
        self.watched, self._stepped = [key for key in watched if key not in self._twins], {}
        self._agreed_at = self._model.changes
        self._pending.clear()

    def fingerprint(self, turn: int) -> int:
        """Equal on members that have not drifted. `turn` counts the checks."""
        params = {f"parameter {index}": param for index, param in enumerate(self._model.params)}
        tensors = [
            self._places[key].tensor if key in self._places else params.get(key) for key in self.watched
        ]
        parts = [[] if tensor is None else parts_of(tensor) for tensor in tensors]
        turns = 1 + sum(part.nbytes for of_one in parts for part in of_one) // CHECKED_BYTES
        weights = []
        for key, of_one in list(zip(self.watched, parts, strict=True))[turn % turns :: turns]:
            if key not in self._places or not self._places[key].is_buffer:
                weights += of_one
            elif hash_tensors(of_one) != self._buffer_hashes.get(key):
                self._agreed_at = None  # only together can they tell whether it follows their batches
        return hash_tensors(weights)

    def facts(self) -> dict[str, str]:
        """What a joiner must have, to be sent `tensors()`."""
        return {key: describe_tensor(place.tensor) for key, place in self._lasting().items()}

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For a joiner, those outside the optimizer: the ones that change with the steps, and the others."""
        changing: dict[str, Tensor] = {}
        frozen: dict[str, Tensor] = {}
        for key, place in self._lasting().items():
            is_changing = place.is_buffer or place.tensor.requires_grad
            (changing if is_changing else frozen).update(named_parts(key, place.tensor))
        return changing, frozen

    def adopt(self, watched: list[str]) -> None:
        """On a joiner, once it holds the members' `tensors()`."""
        self._places = self._survey()
        self.watched, self._agreed_at = watched, self._model.changes
        self.note_buffers()
        self._stepped, self._cleared = {}, set()
        self._pending.clear()

    @property
    def _group_argument(self) -> Any:
        return getattr(self._optimizer(), "_group_argument", None)

    @property
    def _is_in_charge(self) -> bool:
        """False for an optimizer that is alone only because nobody gave it a group."""
        return self._group_argument is not None or torch.distributed.is_initialized()

    def _meet(self) -> None:
        """Before the first exchange, as a founder or as a joiner."""
        if not self._has_met:
            if isinstance(self._group_argument, ElasticGroup):
                gc.collect()  # a wrapper that is garbage on one side would have a joiner refused
            self._model.search_again()
            self._has_met = True

    def _find_twins(self, frozen: Sequence[Tensor]) -> set[int]:
        left_out = set(map(id, frozen))
        return twins_in(self._model.roots, [p for p in self._model.params if id(p) not in left_out])

    def _name(self, key: str) -> str:
        return self._places[key].name if key in self._places else key

    def _own(self, frozen: Sequence[Tensor]) -> dict[str, Tensor]:
        marked, wanted, found = self._marked(), set(map(id, frozen)), {}
        for index, param in enumerate(self._model.params):
            is_marked = id(param) in marked or is_local(param)
            if is_marked and id(param) not in wanted:
                raise ValueError(
                    f"parameter {index} is marked by keep_local(), but this optimizer would keep it equal on "
                    "all workers: give it to an optimizer of its own"
                )
            if id(param) in wanted and not is_marked:
                found[f"parameter {index}"] = param
        return found

    def _marked(self) -> set[int]:
        return {key for root in self._model.roots for key in kept_local(root)}

    def _survey(self) -> dict[str, _Place]:
        """A key names a tensor from the nearest of the optimizer's, so a worker's wrappers do not count."""
        with _lock:
            others = [one for other in _known if other._is_in_charge and (one := other._optimizer())]
        index_of = {id(param): index for index, param in enumerate(self._model.params)}
        seen = {*index_of, *self._marked(), *(id(param) for one in others for param, _ in _entries(one))}
        names = {id(at.tensor): at.name for root in self._model.roots for at in _places_in(root)}
        holders = []
        for module in self._model.modules:
            places = list(_places_in(module))
            if ours := [(index_of[id(at.tensor)], at.name) for at in places if id(at.tensor) in index_of]:
                holders.append((len(places), min(ours), places))
        found = []
        for _, (index, anchor), places in sorted(holders, key=lambda holder: holder[:2]):
            for place in places:
                if (key := id(place.tensor)) not in seen:
                    seen.add(key)
                    named = place._replace(name=names.get(key, place.name))
                    found.append((f"{place.name}, beside {anchor}, which is parameter {index}", named))
        counts = Counter(key for key, _ in found)
        return {key: place for key, place in found if counts[key] == 1}

    def _lasting(self) -> dict[str, _Place]:
        """Buffers that a state dict leaves out may be caches, of any size. So may those that began empty."""
        self._meet()
        return {key: at for key, at in self._survey().items() if at.is_saved and key not in self._growing}

    def _report(self, key: str, tensor: Any, buffer_hash: int | None, twins: set[int]) -> _Report:
        # Shards of a frozen base may lie across the very workers that vote.
        form = describe_tensor(tensor) if parts_of(tensor) else "no values"
        form += f", shard {tensor.device_mesh.get_coordinate()}" if is_sharded(tensor) else ""
        if buffer_hash is not None:
            module = self._places[key].module()
            if getattr(module, "track_running_stats", False) and getattr(module, "training", False):
                return _Report(form, is_own=True)
            return _Report(form, is_own=buffer_hash != self._buffer_hashes.get(key), value=buffer_hash)
        gradient = None if id(tensor) in self._cleared else _gradient_hash(tensor)
        stepped = self._stepped.get(id(tensor))
        if id(tensor) in twins and tensor.grad is None and stepped is None:
            return _Report(form, is_own=key in self._twins, is_twin=True)
        return _Report(form, gradient=gradient, stepped=stepped)

    def _is_shared(self, key: str, rows: list[_Report], tensor: Tensor) -> bool:
        name, is_own = self._name(key), any(row.is_own for row in rows)
        if len(forms := sorted({row.form for row in rows})) > 1:
            if isinstance(tensor, nn.Parameter) and not is_sharded(tensor):
                warn(
                    f"the workers' models differ, and cannot be made equal: {name} has {' or '.join(forms)}. "
                    "If that is meant, say so with thinwire.keep_local(module)"
                )
            return False
        if is_own and key in self.watched and len({row.value for row in rows}) > 1:
            warn(
                f"the buffer {name} was equal on all workers, and has come to differ: call "
                "thinwire.sync_model(model, buffers_only=True), or thinwire.keep_local(module) if it is meant"
            )
        return not is_own

    def _refuse_unaveraged(
        self, group: Group, topic: str, reports: dict[str, list[_Report]], tensors: dict[str, Tensor]
    ) -> set[int]:
        """Returns those whose weights are equal although their gradients were not, by id."""
        suspects = [key for key, rows in reports.items() if any(r.stepped != rows[0].stepped for r in rows)]
        if not suspects:
            return set()
        weights = group.share(topic, [_hash(tensors[key]) for key in suspects])
        for key, hashes in zip(suspects, zip(*weights, strict=True), strict=True):
            if len(set(hashes)) > 1:
                kind = next(row.stepped[0] for row in reports[key] if row.stepped)
                raise MismatchError(_UNAVERAGED.format(kind=kind, name=self._name(key)))
        return {id(tensors[key]) for key in suspects}

    def _before_step_of(self, optimizer: Optimizer) -> None:
        """It never communicates, since the other workers may not be here. The next agreement does."""
        if optimizer is self._optimizer() or not self._is_in_charge:
            return
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        known_size, pending = self._pending.get(optimizer, (None, []))
        if known_size != size:
            is_alone = isinstance(self._group_argument, SoloGroup)
            places = {} if is_alone or not self._model.roots else self._survey()
            names = {id(place.tensor): place.name for place in places.values()}
            pending = [(p, group, names[id(p)]) for p, group in _entries(optimizer) if id(p) in names]
        left, kind = [], type(optimizer).__name__
        for param, group, name in pending:
            if id(param) in self._cleared or id(param) in self._stepped:
                continue
            if group.get("lr") == 0 or (gradient := _gradient_hash(param)) is None:
                left.append((param, group, name))
            elif self._unaveraged.get(id(param)) == gradient:
                self._pending.clear()
                raise MismatchError(_UNAVERAGED.format(kind=kind, name=name))
            else:
                self._stepped[id(param)], self._agreed_at = [kind, gradient], None
        self._pending[optimizer] = size, left


def _entries(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any]]]:
    return [(param, group) for group in optimizer.param_groups for param in group["params"]]


def _places_in(holder: nn.Module) -> Iterator[_Place]:
    for path, module in holder.named_modules():
        for table in (module._parameters, module._buffers):
            for attribute, tensor in table.items():
                if tensor is not None:
                    name = f"{path}.{attribute}".lstrip(".")
                    yield _Place(name, weakref.ref(module), attribute, table is module._buffers)


def _is_empty(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.numel()


def _hash(tensor: Tensor) -> int:
    return hash_tensors(parts_of(tensor))


def _gradient_hash(param: Tensor) -> int | None:
    """None unless it could tell workers apart: LoRA's first gradient is zero on all of them."""
    parts = [] if param.grad is None else parts_of(param.grad)
    return hash_tensors(parts) if parts and parts[-1].any() and parts[-1].isfinite().all() else None
