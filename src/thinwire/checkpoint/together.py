"""Keeps workers in step through a save or a load: one's failure is everyone's error, not a hang."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from thinwire.comm import Group, GroupLike, resolve_group, run_on_all
from thinwire.comm.same_call import MeshWorkers
from thinwire.errors import CheckpointError
from thinwire.exchange import Intent
from thinwire.optim import Lion, LocalSGD
from thinwire.optim.base import unwrap_optimizer
from thinwire.optim.voting.replica import ACTIVITIES
from thinwire.optim.workers import SyncedElsewhere

T = TypeVar("T")


class Together:
    """A fixed set of workers inside a save or a load."""

    def __init__(self, group: Group, activity: str) -> None:
        self.group, self._activity = group, activity

    def run(self, action: Callable[[], Any]) -> list[Any]:
        """Runs `action` on every worker, and returns all their results, which must be JSON."""
        return run_on_all(self.group, self._activity, action, CheckpointError)


def meet(model: nn.Module, optimizer: Optimizer | None, group: GroupLike, intent: Intent) -> Group:
    """Returns the group that saves or loads."""
    inner, near = unwrap_optimizer(optimizer), next(model.parameters(), None)
    groups = optimizer.param_groups if optimizer else []
    mesh = MeshWorkers([*model.parameters(), *(param for each in groups for param in each["params"])])
    if group is None or resolve_group(group, near=near).size >= mesh.size:
        mesh.require_same_call(ACTIVITIES[intent])
    if isinstance(inner, Lion | LocalSGD) and not isinstance(inner._group_argument, SyncedElsewhere):
        return inner._meet(intent, None if group is None else resolve_group(group, near=near))
    return resolve_group(group, near=near)


def carry_out(group: Group, intent: Intent, procedure: Callable[[Together], T]) -> T:
    """An elastic group starts `procedure` again if it loses a member."""
    activity = ACTIVITIES[intent]
    return group.together(activity, lambda members: procedure(Together(members, activity)))
