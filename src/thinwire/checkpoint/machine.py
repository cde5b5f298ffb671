"""The workers of a machine that is one voter are one worker of a checkpoint, which the first writes.

Its file has a part with what is the others' own: their random state, `extra`, and buffers that differ. So
the same number of workers resumes bit for bit, and any other number needs only the first's state.
"""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire._utils.deferred import resolved
from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire._utils.optimizers import unwrap_optimizer
from thinwire._utils.tensors import parts_of
from thinwire.checkpoint import state
from thinwire.comm import GroupLike, describe_tensor, run_on_all
from thinwire.comm.machine import Machine
from thinwire.comm.serialization import Payload, hand_over
from thinwire.elastic import ElasticGroup
from thinwire.errors import CheckpointError
from thinwire.exchange import Activity
from thinwire.optim import ReplicatedOptimizer
from thinwire.optim.machine import MachineStep

OTHERS = "other_workers"  # the name of that part


def machine_of(optimizer: Optimizer | None, group: GroupLike) -> Machine:
    """Of the workers that save or load together."""
    given = getattr(unwrap_optimizer(optimizer), "group_argument", None) if group is None else group
    return given.machine if isinstance(given, ElasticGroup) else Machine()


def gather_others(machine: Machine, model: nn.Module, optimizer: Optimizer | None, extra: Any) -> list[Any]:
    """The own state of each worker but the first, or in its place why that cannot be stored."""
    if machine.size == 1:
        return []
    weights = {name: value for name, value in state.weights_of(model).items() if isinstance(value, Tensor)}
    hashes = {
        name: hash_json([describe_tensor(t), hash_tensors(parts_of(resolved(t)))])
        for name, t in weights.items()
    }
    firsts = machine.share(Activity.SAVE, hashes)[0]

    def capture() -> Any:
        try:
            own = state.capture(model, None if _machine_step(optimizer) else optimizer, extra)
            own["model"] = {name: t for name, t in weights.items() if hashes[name] != firsts.get(name)}
            own = {part: own[part] for part in ("model", "optimizer", "random", "extra")}
            return Payload.of(own, copy=False).open()
        except (TypeError, ValueError) as error:  # the other machines must hear of it too
            return f"on worker {machine.rank} of its machine: {error}"

    return [hand_over(machine, capture, source) for source in range(1, machine.size)]


def follow_save(machine: Machine, optimizer: Optimizer | None) -> None:
    """The first worker may have landed a flight before it saved."""
    if machine.size > 1 and isinstance(inner := unwrap_optimizer(optimizer), ReplicatedOptimizer):
        inner.follow_first_worker()


def restore_others(
    machine: Machine, saved: dict[str, Any], is_own: bool, model: nn.Module, optimizer: Optimizer | None
) -> Any:
    """Gives the others what the first worker has loaded, which is `saved` there. Returns the own `extra`.

    Args:
        is_own: whether the machine gets back just what it saved, and has as many workers.
    """
    if machine.size == 1:
        return saved["extra"]
    step = _machine_step(optimizer)
    parts = ["model", "module_versions", "extra", *[OTHERS] * is_own]
    parts += ["optimizer"] if optimizer is not None and step is None else []
    saved = hand_over(machine, lambda: {part: saved[part] for part in parts})
    if machine.rank and is_own:
        own = saved[OTHERS][machine.rank - 1]
        saved = {**saved, **own, "model": {**saved["model"], **own["model"]}}

    def restore() -> None:
        if machine.rank:
            state.restore(saved, model, None if step else optimizer)
            if is_own and optimizer is not None:
                state.restore_random(saved["random"], state.device_of(model, optimizer))

    run_on_all(machine, Activity.LOAD, restore, CheckpointError)
    if step is not None:
        step.follow_load()
    return saved["extra"]


def _machine_step(optimizer: Optimizer | None) -> MachineStep | None:
    return getattr(unwrap_optimizer(optimizer), "machine_step", None)
