"""Checks that workers agree, and makes their tensors equal."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinwire._utils.hashing import bytes_of, hash_json, hash_tensors
from thinwire._utils.shards import is_sharded, local
from thinwire._utils.tensors import can_overwrite, in_batches, parts_of
from thinwire.comm.groups import Group, GroupLike, resolve_group
from thinwire.comm.site import Site, replicas_of
from thinwire.errors import MismatchError

logger = logging.getLogger(__name__)

_BROADCAST_BYTES = 2**24
_BUFFERS = "thinwire.sync_model(buffers_only=True)"
_LOCAL = "_thinwire_keep_local"


def describe_tensor(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)}, {str(tensor.dtype).removeprefix('torch.')}"


def require_equal(group: Group, topic: str, facts: Mapping[str, Any]) -> None:
    """Raises on every member, naming the first fact on which one differs from the first member."""
    if len(set(group.share(topic, hash_json(facts)))) > 1 and (
        found := first_difference(group.share(topic, facts))
    ):
        raise MismatchError(found)


def first_difference(facts: Sequence[Mapping[str, Any]], owners: Sequence[str] | None = None) -> str | None:
    """Says how one of `facts` differs from the first, if any does. `owners` are by default the ranks."""
    owners = owners or [f"worker {rank}" for rank in range(len(facts))]
    for other, owner in zip(facts[1:], owners[1:], strict=True):
        for name in {**facts[0], **other}:
            ours, theirs = facts[0].get(name, "absent"), other.get(name, "absent")
            if hash_json(ours) != hash_json(theirs):
                return (
                    f"workers must agree on {name}, but it is {ours} on {owners[0]} and {theirs} on {owner}"
                )
    return None


def run_on_all(group: Group, topic: str, action: Callable[[], Any], error_type: type[Exception]) -> list[Any]:
    """Returns every member's result of `action`, which must be JSON. If one fails, all raise."""
    result, problem, cause = None, None, None
    try:
        result = action()
    except Exception as error:
        problem, cause = str(error) or type(error).__name__, error
    results, problems = zip(*group.share(topic, (result, problem)), strict=True)
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise error_type(
                problem if len(set(problems)) == 1 else f"on worker {rank}: {problem}"
            ) from cause
    return list(results)


@torch.no_grad()
def equalize(
    group: Group, topic: str, tensors: Sequence[Tensor], source: int = 0, *, names: Sequence[str] = ()
) -> list[int]:
    """Gives all members the values of `source`, sending only tensors that differ. Returns their indices."""
    hashes = group.share(topic, [hash_tensors(parts_of(tensor)) for tensor in tensors])
    differing = [index for index, column in enumerate(zip(*hashes, strict=True)) if len(set(column)) > 1]
    parts = [parts_of(tensors[index]) if can_overwrite(tensors[index]) else [] for index in differing]
    sizes = group.share(topic, [[part.nbytes for part in of_one] for of_one in parts]) if parts else []
    for index, column in zip(differing, zip(*sizes, strict=True), strict=True):
        if not column[0] or any(theirs != column[0] for theirs in column):
            raise MismatchError(
                f"{names[index] if names else 'a tensor'} differs between workers, and is quantised, sparse "
                "or offloaded in a way that cannot be sent: load it from the same file, with the same options"
            )
    numbered = dict(enumerate(part for of_one in parts for part in of_one))
    for batch in map(dict.values, in_batches(numbered, _BROADCAST_BYTES)):
        data = group.broadcast(torch.cat([bytes_of(tensor).cpu() for tensor in batch]), source)
        for tensor, part in zip(batch, data.split([tensor.nbytes for tensor in batch]), strict=True):
            tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))  # the clone aligns it
    return differing


def keep_local(part: nn.Module | nn.Parameter) -> None:
    """Marks a part of the model in which each worker keeps its own values, such as a personal head.

    `sync_model` and the optimizers then neither compare nor overwrite it. Train it with an optimizer
    that does not communicate. Every worker must call it, before the first step.

    Args:
        part: a module, with all its parameters and buffers, or one parameter.

    Examples:
        >>> keep_local(torch.nn.Linear(4, 1))
    """
    if not isinstance(part, nn.Module | nn.Parameter):
        raise TypeError(f"keep_local takes a module or a parameter, not a {type(part).__name__}")
    setattr(part, _LOCAL, True)


def is_local(part: nn.Module | Tensor) -> bool:
    """Whether `keep_local` was given this very object."""
    return _LOCAL in vars(part)


def kept_local(model: nn.Module) -> set[int]:
    """The ids of its parameters and buffers that `keep_local` covers."""
    inside = [t for part in filter(is_local, model.modules()) for t in (*part.parameters(), *part.buffers())]
    return set(map(id, (*inside, *filter(is_local, model.parameters()))))


def sync_model(model: nn.Module, group: GroupLike = None, *, buffers_only: bool = False) -> None:
    """Gives every worker the first worker's weights and buffers, frozen ones included.

    Only tensors that differ are sent, so workers that loaded the same file pay for hashes alone.
    Every worker must call it. Of a sharded model, each shard takes that of the first replica. What
    `keep_local` has marked stays as it is.

    Args:
        model: a module with the same names, shapes and dtypes on every worker.
        group: a torch process group, or an `ElasticGroup`, which from then on sends the model to joiners
            too. None is the default group, or no other worker if there is none.
        buffers_only: syncs only the buffers of the state dict, such as BatchNorm's statistics. Use it during
            a run, as before an evaluation, since under `LocalSGD` each worker has weights of its own. The
            buffers come from the first worker that has the fewest inf or NaN values, which a skipped step
            may have left in them. It does not change what joining workers are sent.

    Examples:
        >>> sync_model(torch.nn.BatchNorm1d(4))
    """
    named = dict([*model.named_parameters(), *model.named_buffers()])
    tensors, own = list(named.values()), kept_local(model)
    if any(map(is_sharded, tensors)):
        members = replicas_of(tensors, Site.of_tensors(tensors), group)
    else:
        members = resolve_group(group, near=next(iter(tensors), None))
    if not buffers_only:
        members.track_numbered("model", model)  # never in mid-run: a joiner would lack it, and be refused
        shared = {name: local(tensor) for name, tensor in named.items() if id(tensor) not in own}
        sync_tensors(members, "thinwire.sync_model()", shared)
        return
    if buffers := {name: t for name, t in _persistent_buffers(model).items() if id(named[name]) not in own}:
        members.across_replicas(_BUFFERS, lambda replicas: _sync_buffers(replicas, buffers))


def _persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The others are caches, and may have any size."""
    saved = model.state_dict(keep_vars=True)
    held = set(map(id, saved.values()))  # a wrapper such as `checkpoint_wrapper` renames them there
    return {name: local(t) for name, t in model.named_buffers() if name in saved or id(t) in held}


def _sync_buffers(group: Group, named: Mapping[str, Tensor]) -> None:
    if group.size == 1:
        return
    facts = {name: describe_tensor(tensor) for name, tensor in named.items()}
    # A float8 tensor has no isfinite().
    floats = (t.float() if t.itemsize == 1 else t for t in named.values() if t.is_floating_point())
    own = sum(int(tensor.isfinite().logical_not().sum()) for tensor in floats)
    hashes, spoilt = zip(*group.share(_BUFFERS, [hash_json(facts), own]), strict=True)
    if len(set(hashes)) > 1:
        require_equal(group, _BUFFERS, facts)
    source = spoilt.index(min(spoilt))
    equalize(group, _BUFFERS, [named[name] for name in sorted(named)], source)
    if source and group.rank == 0:
        logger.warning("the buffers of worker 0 had inf or NaN: all now hold those of worker %d", source)
    # An inf may be meant, as in a mask.
    if min(spoilt) and group.rank == 0 and (lost := [name for name, t in named.items() if t.isnan().any()]):
        logger.warning("no worker had sound buffers, so all now have NaN in %s", lost[0])


def sync_tensors(group: Group, topic: str, named: Mapping[str, Tensor]) -> None:
    """`equalize`, once it is certain that all members have the same names, shapes and dtypes."""

    def sync(members: Group) -> None:
        if members.size > 1:
            require_equal(members, topic, {name: describe_tensor(tensor) for name, tensor in named.items()})
            equalize(members, topic, [named[name] for name in sorted(named)], names=sorted(named))

    group.across_replicas(topic, sync)
