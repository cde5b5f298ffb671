"""An elastic group's time limits, and its arguments from the environment."""

import contextlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from thinwire._utils.processes import under_thinwire_run
from thinwire._utils.shards import REPLICA
from thinwire.comm.machine import Machine
from thinwire.comm.transport.addresses import SECRET_VARIABLE, format_address
from thinwire.errors import InputError

logger = logging.getLogger(__name__)

MACHINE_VARIABLE, MIN_WORKERS_VARIABLE = "THINWIRE_MACHINE", "THINWIRE_MIN_WORKERS"
MAX_SECONDS = 10**7
POLL_SECONDS = 0.05  # between looks at a deadline, while waiting for the control thread


@dataclass
class Limits:
    """See `ElasticGroup`. Those in `common` are rank 0's, or one worker could drop or stall the rest."""

    min_workers: int = 1
    heartbeat_timeout: float = 5.0
    straggler_timeout: float = 1800.0
    timeout: float = 300.0

    def __post_init__(self) -> None:
        if not isinstance(self.min_workers, int) or self.min_workers < 1:
            raise InputError(f"min_workers must be a whole number from 1 up, not {self.min_workers!r}")
        for name in (limit.name for limit in fields(self) if limit.type is float):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_SECONDS:
                raise InputError(f"{name} must be above 0 and at most {MAX_SECONDS} seconds, not {seconds!r}")

    @property
    def common(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name != "timeout"}

    def adopt(self, common: Mapping[str, float]) -> None:
        for name in common:
            if (ours := getattr(self, name)) not in (common[name], getattr(Limits, name)):
                logger.warning(
                    "this worker was given %s=%g, and takes the run's %g", name, ours, common[name]
                )
            setattr(self, name, common[name])

    @property
    def heartbeat_interval(self) -> float:
        return min(self.heartbeat_timeout / 5, 1.0)

    @property
    def joiner_timeout(self) -> float:
        """How long a joiner that is alive may hold the members up without getting any further."""
        return max(self.straggler_timeout, self.timeout)

    @property
    def longest_wait(self) -> float:
        """The last resort, for a collective that hangs although every member seems to be in it."""
        return max(self.straggler_timeout, Limits.straggler_timeout) + self.timeout


def arguments_from_environment(**options: Any) -> dict[str, Any]:
    """See `ElasticGroup.from_env`, whose `options` these are.

    `thinwire run` sets two variables that users need not know. THINWIRE_BEGIN=HOST:PORT begins a run there,
    as rank 0 of 1. With THINWIRE_MACHINE, the path of a fresh file, the LOCAL_WORLD_SIZE workers that have it
    are a `machine`.
    """
    has_machine = options.get("machine") is not None
    path = None if has_machine else os.environ.get(MACHINE_VARIABLE)
    arguments = _place_in_run(options.get("mesh"), counts_machines=has_machine or bool(path))
    if os.environ.get(MIN_WORKERS_VARIABLE):
        arguments["min_workers"] = least = _number(MIN_WORKERS_VARIABLE)
        if (own := options.get("min_workers", least)) != least:
            raise InputError(
                f"the script sets min_workers={own}, and --min-workers or {MIN_WORKERS_VARIABLE} is {least}: "
                "leave one out"
            )
    if not path:
        return arguments
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        if not os.environ.get(name):
            raise InputError(f"{MACHINE_VARIABLE} is set, and needs {name} too")
    rank, size = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    if not 0 <= rank < size:
        raise InputError(f"LOCAL_RANK must be from 0 to LOCAL_WORLD_SIZE - 1, not {rank} of {size}")
    limits = Limits(**{limit.name: options[limit.name] for limit in fields(Limits) if limit.name in options})
    machine = Machine.meet(path, rank, size, timeout=limits.timeout, patience=limits.longest_wait)
    if under_thinwire_run():  # which learns from the file that there is a group. A lone worker makes none
        with contextlib.suppress(OSError):
            Path(path).touch()
    return {**arguments, "machine": machine}


def _place_in_run(mesh: Any, *, counts_machines: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        name: os.environ.get(f"THINWIRE_{name.upper()}") or None for name in ("listen", "announce")
    }
    if address := os.environ.get("THINWIRE_JOIN"):
        return {**arguments, "address": address}
    if address := os.environ.get("THINWIRE_BEGIN"):
        return {**arguments, "address": address, "rank": 0, "world_size": 1}
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise InputError(
                f"{name} is not set. Launch with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and "
                "MASTER_PORT, or set THINWIRE_JOIN to the HOST:PORT of a member"
            )
    host, world_size = os.environ["MASTER_ADDR"].strip("[]"), _number("WORLD_SIZE")
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
    if on_one_machine and not os.environ.get(SECRET_VARIABLE):
        host = "127.0.0.1"  # torchrun gives the machine's public name even then
    # MASTER_PORT itself belongs to torch's store.
    port = _number("THINWIRE_PORT") if os.environ.get("THINWIRE_PORT") else _number("MASTER_PORT") + 1
    rank = _number("RANK")
    if counts_machines and os.environ.get("GROUP_RANK") and os.environ.get("GROUP_WORLD_SIZE"):  # torchrun's
        rank, world_size = _number("GROUP_RANK"), _number("GROUP_WORLD_SIZE")
    if REPLICA in (getattr(mesh, "mesh_dim_names", None) or ()):
        rank, world_size = mesh.get_local_rank(REPLICA), mesh[REPLICA].size()
    elif mesh is not None:
        rank, world_size = 0, 1
    return {**arguments, "address": format_address(host, port), "rank": rank, "world_size": world_size}


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise InputError(f"{variable} must be a whole number, not {os.environ[variable]!r}") from None
