"""Keeps equal the parameters that DDP and FSDP do not see: those outside the model, or unfrozen later."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from thinwire._utils.hashing import hash_tensors
from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import is_sharded
from thinwire._utils.step_hooks import call_before_steps
from thinwire.auto.apply.gradients import leaves_of, on_each_gradient
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.task import LossFunc, Task
from thinwire.comm import describe_tensor, resolve_group, sync_tensors
from thinwire.comm.agreement import is_local, kept_local
from thinwire.errors import MismatchError
from thinwire.optim import ReplicatedOptimizer

_TOPIC = "parameters outside the model"


class ExtraParameters:
    """Gives them the first rank's values, and averages the gradients of those that the optimizer has.

    What only shows up inside `loss_func` or in another optimizer is compared, and refused if it differs.

    Args:
        model: as the loop calls it, so perhaps under DDP.
        averages: whether replicas average their gradients. If not, the optimizer keeps them equal.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, task: Task, groups: ProcessGroups, averages: bool
    ) -> None:
        self._optimizer, self._device = optimizer, task.device
        self._world = resolve_group(None, near=torch.empty(0, device=task.device))
        dimensions = groups.by_dimension.items()
        self._groups = [one for name, one in dimensions if one.size() > 1 and (averages or name != "data")]
        under_ddp = isinstance(model, DistributedDataParallel)
        # What DDP or the optimizer keeps equal.
        self._reduced = {p for p in model.parameters() if not averages or (under_ddp and p.requires_grad)}
        own, given = [*model.parameters(), *model.buffers()], parameters_of(optimizer)
        modules = _modules_among(task.loss_func, task.prepare_input)
        held = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        local_ids = set().union(*map(kept_local, modules))
        self._local = {tensor for tensor in held if id(tensor) in local_ids}.difference(given)
        self._equal = {*own, *self._local}  # those that need no check: equal already, or each rank's own
        self._equalize([*given, *held])
        self._model_params = set(model.parameters())
        self._reached = WeakTensorKeyDictionary()  # by the first loss
        self._cleared = WeakTensorKeyDictionary()  # known to stay equal under the optimizer that has them
        self._hashes: list[tuple[str, int]] | None = None
        self._is_compared, self._queued_pass = False, -1
        on_each_gradient({*own, *given}, self._queue)
        call_before_steps(self._before_step)
        if optimizer is not None:  # the hooks are weak, so the optimizer and the wrapped loss keep this alive
            vars(optimizer)["_extra_parameters"] = self

    def around(self, loss_func: LossFunc) -> LossFunc:
        """The first call with gradients shows which parameters it uses, however it gets at them."""

        def watched(batch: Any, output: Any) -> Any:
            if self._hashes is not None or not torch.is_grad_enabled():
                return loss_func(batch, output)
            with _ParameterHashes(self._equal) as seen:
                result = loss_func(batch, output)
            self._hashes = list(seen.hashes.values())
            self._reached.update(dict.fromkeys(leaves_of(filter(torch.is_tensor, tree_leaves(result)))))
            return result

        return watched

    def _equalize(self, tensors: Iterable[Tensor]) -> None:
        new = [t for t in dict.fromkeys(tensors) if t not in self._equal and not is_sharded(t)]
        sync_tensors(self._world, _TOPIC, {f"tensor {i} outside the model": t for i, t in enumerate(new)})
        self._equal.update(new)

    def _queue(self) -> None:
        if (this_pass := torch._C._current_graph_task_id()) != self._queued_pass:
            self._queued_pass = this_pass
            # Queued from within the queue, it runs after DDP and FSDP have reduced their gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._end_backward))

    @torch.no_grad()
    def _end_backward(self) -> None:
        if not self._groups:
            return
        trained = [param for param in parameters_of(self._optimizer) if param.requires_grad]
        if params := [param for param in trained if not is_sharded(param) and param not in self._reduced]:
            self._average(params)

    def _average(self, params: list[Tensor]) -> None:
        """At once and not in the step, since clipping must find the same norm on every rank."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        used = torch.tensor([p.grad is not None for p in params], dtype=torch.float32, device=self._device)
        message = torch.cat([used, *(gradient.flatten().to(self._device) for gradient in gradients)])
        for group in self._groups:
            dist.all_reduce(message.div_(group.size()), group=group)
        used, *means = message.split([len(params), *(param.numel() for param in params)])
        for param, gradient, mean, share in zip(params, gradients, means, used.tolist(), strict=True):
            if share:
                param.grad = gradient.copy_(mean.view(param.shape))

    def _before_step(self, optimizer: Optimizer) -> None:
        params = parameters_of(optimizer)
        if not self._model_params.isdisjoint(params):
            self._compare_values()
        if optimizer in (self._optimizer, getattr(self._optimizer, "inner", None)):
            is_ours = optimizer is self._optimizer  # an inner one may hold fp32 copies
            if is_ours and self._groups and not self._equal.issuperset(params):  # a group was added
                self._equalize(params)
            return
        if self._model_params.isdisjoint(params):
            params = [param for param in params if param in self._reached or param in self._equal]
        params = [p for p in params if p.requires_grad and not (p in self._reduced or is_sharded(p))]
        params = [p for p in params if not (p in self._cleared or p in self._local or is_local(p))]
        syncs_itself = isinstance(optimizer, ReplicatedOptimizer)
        if syncs_itself or (params and self._have_equal_gradients(optimizer, params)):
            self._cleared.update(dict.fromkeys(params))

    def _compare_values(self) -> None:
        if self._is_compared:
            return
        self._is_compared = True
        first, *others = self._world.share(_TOPIC, self._hashes or [])
        for rank, theirs in enumerate(others, 1):
            if [kind for kind, _ in theirs] != [kind for kind, _ in first]:
                continue  # its batch took another branch
            for (kind, expected), (_, found) in zip(first, theirs, strict=True):
                if found != expected:
                    self._is_compared = False
                    raise MismatchError(
                        f"loss_func uses a parameter outside the model ({kind}) that differs between rank 0 "
                        f"and rank {rank}: call thinwire.sync_model() on its module before training"
                    )

    def _have_equal_gradients(self, optimizer: Optimizer, params: list[Tensor]) -> bool:
        """Raises if they differ. False if there are none yet, or only zeros, which show nothing."""
        gradients = [param.grad.to_dense() for param in params if param.grad is not None]
        if len(set(self._world.share(_TOPIC, hash_tensors([*params, *gradients])))) > 1:
            raise MismatchError(
                f"this {type(optimizer).__name__} would step parameters on each rank's own gradients, so the "
                f"ranks would drift apart. The first has {describe_tensor(params[0])}. Return them from "
                "optim_param_func, in a group of their own, and step only result.optim"
            )
        return any(gradient.any() for gradient in gradients)


class _ParameterHashes(TorchFunctionMode):
    """Frozen parameters leave no trace in a graph. Each is hashed as it is used, since FSDP may free it."""

    def __init__(self, known: Collection[Tensor]) -> None:
        super().__init__()
        self._known = known
        self.hashes: dict[Tensor, tuple[str, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is not nn.Parameter or leaf in self._known or leaf in self.hashes or is_local(leaf):
                continue
            if leaf.layout == torch.strided and leaf.untyped_storage().nbytes() and not leaf.is_meta:
                self.hashes[leaf] = describe_tensor(leaf), hash_tensors([leaf])
        return func(*args, **(kwargs or {}))


def _modules_among(*functions: Any) -> list[nn.Module]:
    """A method stands for its module."""
    owners = (getattr(function, "__self__", function) for function in functions)
    return [owner for owner in owners if isinstance(owner, nn.Module)]
