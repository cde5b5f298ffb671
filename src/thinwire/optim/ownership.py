"""Whose state a state dict holds. Most savers assume that all workers have the same, and keep only one.

The mark lies in the first parameter group, because some wrappers keep no other part of a state dict.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.comm import Group
from thinwire.elastic import ElasticGroup
from thinwire.errors import CheckpointError, ThinwireError, warn
from thinwire.optim.accelerate_files import load_own_state, save_own_state

STORED_IN = "stored_in"  # the only key of what stands for an optimizer in a file of thinwire.lightning
_KEY = "worker"
_NO_STATE = 0  # the number of replicas, in the mark of a worker whose machine's first holds the state
_REMEDY = "Use thinwire.save and thinwire.load, or have each worker torch.save its state dict to its own file"


class _Owner(tuple[int, int]):
    """A worker's rank among the replicas, and how many replicas there are."""

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Size, (tuple(self),)  # torch.load refuses classes that it does not know

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        """Called by torch.distributed.checkpoint, which keeps one worker's value for each name."""
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        rank = dist.get_rank() if dist.is_initialized() else self[0]
        if rank not in map(int, re.findall(r"\d+", name.partition("param_groups")[0])):
            raise CheckpointError(
                "each worker has optimizer state of its own, and torch.distributed.checkpoint would keep a "
                f'mix of them. {_REMEDY}, or give it a key with the rank, such as f"optimizer{{rank}}"'
            )
        return [WriteItem(index=MetadataIndex(name), type=WriteItemType.BYTE_IO)]


class _Mark(dict[str, Any]):
    """Holds an `_Owner` under "place", until torch.distributed.checkpoint begins to load into it.

    That load sets every entry anew, and then asks the folder for each value that is not a dict. Older folders
    have no mark, and the others have the rank in their keys, so it must find nothing to ask for here.
    """

    def __setitem__(self, key: str, _: Any) -> None:
        super().__setitem__(key, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)

    def __deepcopy__(self, _: Any) -> "_Mark":
        return _Mark(self)  # or async_save would write a plain copy


def for_saving(
    state_dict: dict[str, Any],
    group_of: Callable[[], Group],
    *,
    is_own: bool,
    weights: Mapping[int, Tensor] | None = None,
) -> dict[str, Any]:
    """The end of `state_dict()`.

    Args:
        is_own: whether the state may differ from the other workers'.
        weights: the parameters that differ between workers too, by index.
    """
    if (place := _place_in(group_of)) is None:
        return state_dict
    if is_own or place[1] == _NO_STATE:
        first, *others = state_dict["param_groups"]
        state_dict = {**state_dict, "param_groups": [{**first, _KEY: _Mark(place=_Owner(place))}, *others]}
    save_own_state(state_dict, weights or {})
    return state_dict


def for_loading(
    state_dict: dict[str, Any], group_of: Callable[[], Group], *, params: Sequence[Tensor] = ()
) -> dict[str, Any]:
    """The beginning of `load_state_dict()`. Raises if it is another worker's."""
    if STORED_IN in state_dict:
        raise CheckpointError(
            f"each worker's optimizer state is in {state_dict[STORED_IN]}, beside the checkpoint. Under a "
            "strategy of thinwire.lightning, use trainer.fit(ckpt_path=...) or fabric.load(path, state)"
        )
    state_dict = load_own_state(state_dict, params)
    owner, place = _owner_of(state_dict), _place_in(group_of)
    if owner is None or (place is not None and place[1] == _NO_STATE):
        return unmarked(state_dict)
    if owner[1] == _NO_STATE:
        raise CheckpointError(
            f"this is the state dict of worker {owner[0]}, which holds no momentum: of a machine's workers, "
            "only the first does. Use thinwire.save and thinwire.load, or save the state dict where "
            "group.machine.rank is 0"
        )
    if place is not None and owner[1] != place[1]:
        warn(
            f"this optimizer state is that of worker {owner[0]} of {owner[1]}, and there are {place[1]} "
            "workers, so some state is lost or repeated. thinwire.save and thinwire.load would take the mean"
        )
    elif place is not None and owner != place:
        raise CheckpointError(
            f"this is the optimizer state of worker {owner[0]}, and worker {place[0]} had its own: its "
            f"momentum, and under LocalSGD its steps since the last round. {_REMEDY}. To load it all the "
            f'same, first del state_dict["param_groups"][0]["{_KEY}"]'
        )
    return unmarked(state_dict)


def unmarked(state_dict: dict[str, Any]) -> dict[str, Any]:
    if _mark_of(state_dict) is None:
        return state_dict
    first, *others = state_dict["param_groups"]
    return {**state_dict, "param_groups": [{k: v for k, v in first.items() if k != _KEY}, *others]}


def _mark_of(state_dict: dict[str, Any]) -> Any:
    first: dict[str, Any] = next(iter(state_dict["param_groups"]), {})
    return first.get(_KEY)


def _owner_of(state_dict: dict[str, Any]) -> tuple[int, ...] | None:
    return tuple((_mark_of(state_dict) or {}).get("place", ())) or None


def _place_in(group_of: Callable[[], Group]) -> tuple[int, int] | None:
    """This worker's replica, and their number. None if it is alone, or its rank says nothing."""
    try:
        group = group_of()
    except (ThinwireError, ValueError):  # there is no process group yet, which is for the first step to say
        return None
    if isinstance(group, ElasticGroup) and group.machine.rank:
        return group.rank, _NO_STATE
    numbers, shards = list(dict.fromkeys(group.numbers)), group.shards or 1  # a machine's workers share one
    # Once an elastic run has lost or gained a worker, ranks have moved and joiners hold others' state.
    if len(numbers) == shards or not group.is_member or numbers != list(range(len(numbers))):
        return None
    return group.numbers[group.rank] // shards, len(numbers) // shards
