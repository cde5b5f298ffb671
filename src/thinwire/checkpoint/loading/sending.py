"""Gives a snapshot's state to the workers whose disks lack it."""

from typing import Any

from torch.optim import Optimizer

from thinwire._utils.optimizers import parameters_by_key
from thinwire._utils.shards import is_sharded, local
from thinwire.checkpoint.state import shard_like
from thinwire.comm import Group
from thinwire.comm.serialization import Payload


def send_state(
    group: Group, donors: dict[int, int], saved: dict[str, Any], optimizer: Optimizer | None
) -> None:
    """Fills `saved` on each rank in `donors` with that of its donor. Every worker must call it."""
    for donor in sorted(set(donors.values())):
        if group.rank == donor:
            Payload.of(_plain(saved) if optimizer else [saved, []], copy=False).send(group)
            continue
        payload = Payload.receive(group, donor)
        if donors.get(group.rank) == donor:
            received, sharded = payload.open()
            saved.update(received)
            for key, name in sharded if optimizer else ():
                assert optimizer is not None
                param = parameters_by_key(saved["optimizer"], optimizer)[key]
                entry = saved["optimizer"]["state"][key]
                entry[name] = shard_like(param, entry[name])


def _plain(saved: dict[str, Any]) -> list[Any]:
    """With blocks in place of sharded optimizer state, and a list of where that is."""
    entries = saved["optimizer"]["state"]
    sharded = [(key, name) for key, entry in entries.items() for name in entry if is_sharded(entry[name])]
    blocks = {key: {name: local(value) for name, value in entry.items()} for key, entry in entries.items()}
    return [{**saved, "optimizer": {**saved["optimizer"], "state": blocks}}, sharded]
