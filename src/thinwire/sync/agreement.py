"""Before the first exchange and after any change, workers compare settings and make their state equal."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from thinwire._utils.hashing import hash_tensors
from thinwire._utils.shards import local
from thinwire.comm import Group, describe_tensor, equalize, require_equal
from thinwire.errors import warn
from thinwire.exchange import WIRE_VERSION, Activity
from thinwire.sync.replica import Replica

logger = logging.getLogger(__name__)

_SAME_GRADIENTS = (
    "every worker has the same gradients. If the model is wrapped in DistributedDataParallel, they are still "
    "being all-reduced at every step: pass the bare model, or under Accelerate import Accelerator from "
    "thinwire.accelerate. If not, give each worker its own batches."
)


def agree(replica: Replica, group: Group) -> tuple[list[int], list[Any]]:
    """Returns the arguments of `Replica.adopt`. It is safe to repeat."""
    params, site, topic = replica.params(), replica.replicas.site, Activity.STEP
    shard = {"the shard that they hold": f"{site.index} of {site.size}"}
    require_equal(group, topic, {**shard, **lasting_facts(replica), **replica.progress()})

    is_telling = not replica.has_averaged_gradients
    own_hash = _hash_gradients(params) if is_telling and group.size > 1 else None
    report = [replica.trained(), own_hash, replica.note_for_others()]
    trained, gradient_hashes, notes = zip(*group.share(topic, report), strict=True)
    # A parameter that is frozen on every member, such as the base under LoRA, is never sent.
    indices = sorted(chosen := set().union(*trained))
    replica.check(shared := [params[index] for index in indices])

    if not replica.replicas.is_alone:
        replica.untrained.agree(group, topic, [p for index, p in enumerate(params) if index not in chosen])
    copied = equalize(group, topic, [t for named in replica.shared_tensors(shared) for t in named.values()])
    if copied and is_telling and group.rank == 0:
        logger.warning(
            "%d tensors differed between workers before step %d: all now hold those of worker 0",
            len(copied),
            replica.optimizer.steps + 1,
        )
    if own_hash is not None and set(gradient_hashes) == {own_hash}:
        warn(_SAME_GRADIENTS)
    return indices, list(notes)


def lasting_facts(replica: Replica) -> dict[str, Any]:
    """What a joiner must have as well."""
    params = replica.params()
    return {
        "the version of thinwire's wire format": WIRE_VERSION,
        "the number of parameters": len(params),
        **{f"parameter {index}": describe_tensor(param) for index, param in enumerate(params)},
        **replica.options(),
    }


def in_fp32(setting: Any) -> Any:
    """A setting as workers compare it. Two hosts' cos() may differ in the last bit of a double."""
    if isinstance(setting, float):
        return _rounded(setting)
    if hasattr(setting, "tolist"):  # a tensor, or numpy's
        return in_fp32(setting.item() if math.prod(setting.shape) == 1 else setting.tolist())
    if setting is None or isinstance(setting, bool | str) or (type(setting) is int and abs(setting) > 2**24):
        return setting
    if isinstance(setting, Sequence):
        return list(map(in_fp32, setting))
    return _rounded(float(setting)) if isinstance(setting, SupportsFloat) else type(setting).__name__


@functools.lru_cache(maxsize=64)
def _rounded(value: float) -> float:
    return float(str(np.float32(value)))  # through str, a value such as 0.001 stays exact


def _hash_gradients(params: list[Tensor]) -> int | None:
    """None if they could be equal by chance, as zeros are."""
    gradients = [local(p.grad) for p in params if p.grad is not None and p.grad.layout == torch.strided]
    return hash_tensors(gradients) if any(g.any() and g.isfinite().all() for g in gradients) else None
