"""One module under `fully_shard`. All use of FSDP2's private names is in this file."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from itertools import compress
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire.sharding.casts import cast_all_inputs, cast_inputs
from thinwire.sharding.forward_hooks import with_input_grad, without_views
from thinwire.sharding.mesh import device_of
from thinwire.sharding.offload import policy_for

_REPLACED = "_replaced_by_a_shard"


class Unit:
    """Shards the parameters of `module` that no inner unit has, and that are not `ignored`.

    FSDP2 reduces only the gradients that exist, so ranks that used different parameters would hang or add
    one's gradient to another's. A unit fills the gaps with zeros, and records which ones it made up.

    Args:
        is_root: the module is the outermost one, whose inputs come from the user.
        offload: the shards and their gradients are kept on the host.

    Attributes:
        postponed: gradients stay whole and local when the unit's backward ends.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        compute_dtype: torch.dtype | None,
        *,
        free_after_forward: bool,
        ignored: Collection[nn.Parameter],
        offload: bool,
        is_root: bool = False,
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.module: Any = module
        self.offload = offload
        originals = [param for param in module.parameters() if param not in ignored]
        for param in originals:
            if param.is_meta:  # it gets memory and stays the same object, so ties hold
                empty = torch.empty_like(param, device=device_of(mesh), requires_grad=False)
                torch.utils.swap_tensors(param, nn.Parameter(empty, param.requires_grad))
        reduce_dtype = None if compute_dtype is None else torch.float32
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=free_after_forward,
            mp_policy=MixedPrecisionPolicy(compute_dtype, reduce_dtype, cast_forward_inputs=False),
            offload_policy=policy_for(mesh, offload),
            ignored_params=set(ignored),
        )
        for original in set(originals).difference(module.parameters()):
            vars(original)[_REPLACED] = True
        module.register_forward_hook(without_views, prepend=True)
        if compute_dtype is not None:
            hook = partial(cast_all_inputs if is_root else cast_inputs, compute_dtype)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        if not is_root:
            module.register_forward_pre_hook(self._require_input_grad, prepend=True, with_kwargs=True)
        self.postponed = False
        self._used: set[nn.Parameter] = set()
        self._made_up: set[nn.Parameter] = set()
        self._state = cast(Any, module)._get_fsdp_state()
        self._end_backward = self._state._root_post_backward_final_callback
        self._group = self._state._fsdp_param_group
        self._members = self._group.fsdp_params if self._group else []
        if self._group:
            self._reduce, self._group.post_backward = self._group.post_backward, self._fill_and_reduce
            self._group.wait_for_unshard = partial(_outside_inference_mode, self._group.wait_for_unshard)

    def parameters(self) -> list[nn.Parameter]:
        """The shards, also while the module shows gathered weights."""
        return [member.sharded_param for member in self._members]

    def gathered_parameters(self) -> list[nn.Parameter]:
        """What the module shows in place of the shards while it is gathered."""
        return [member.unsharded_param for member in self._gathered_members()]

    def show(self, *, shards: bool) -> None:
        """Chooses what the module shows while its weights stay gathered."""
        if self._group and self._group.is_unsharded:
            for member in self._members:
                member._setattr_on_modules(member.sharded_param if shards else member.unsharded_param)

    def discard(self, params: Collection[nn.Parameter]) -> None:
        """Forgets what earlier backward passes have held back for these shards."""
        members = [member for member in self._gathered_members() if member.sharded_param.requires_grad]
        are_cleared = [member.sharded_param in params for member in members]
        for member in compress(members, are_cleared):
            member.unsharded_param.grad = member.unsharded_accumulated_grad = None
            self._used.discard(member.sharded_param)
        if members and all(are_cleared):
            self._group._partial_reduce_output = None
        elif members and (waiting := self._group._partial_reduce_output) is not None:  # for the replicas
            sizes = [member.padded_sharded_param_size.numel() for member in members]
            for part in compress(waiting.split(sizes), are_cleared):
                part.zero_()

    def hook_backward(self, before: Callable[[], None], end: Callable[[Callable[[], None]], None]) -> None:
        """`end` must call its argument: FSDP's last step of a pass, which reduces the units still waiting."""
        begin = self._state._pre_backward

        def hook(grad: torch.Tensor) -> Any:
            before()
            return begin(grad)

        self._state._pre_backward = hook
        self._state._root_post_backward_final_callback = partial(end, self._end_backward)

    def _require_input_grad(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """FSDP learns that a unit's backward is over from the gradient of an input. If frozen layers come
        before it there is none, and the unit would stay gathered to the end. So ask for one.
        """
        is_trained = torch.is_grad_enabled() and any(param.requires_grad for param in self.parameters())
        return with_input_grad((args, kwargs)) if is_trained else None

    def take_unused(self) -> set[nn.Parameter]:
        """The parameters whose gradient on this rank is only made-up zeros. Starts a new record."""
        unused = self._made_up - self._used
        self._made_up, self._used = set(), set()
        return unused

    def _fill_and_reduce(self, *unused: Any) -> None:
        if self.postponed:
            return
        if self._group.reduce_grads:
            self._fill()
        self._reduce(*unused)

    def _gathered_members(self) -> list[Any]:
        # A unit that was never gathered has no whole parameters, on any rank.
        return [member for member in self._members if hasattr(member, "_unsharded_param")]

    def _fill(self) -> None:
        members = [member for member in self._gathered_members() if member.sharded_param.requires_grad]
        if members and getattr(self._group, "_orig_dtype", True) is None:
            self._group._init_mp_dtypes()  # older torch looked for the gradients' dtype when all were frozen
        for member in members:
            whole = member.unsharded_param
            if whole.grad is not None or member.unsharded_accumulated_grad is not None:
                self._used.add(member.sharded_param)
            else:
                whole.grad = torch.zeros_like(whole, dtype=whole.grad_dtype)
                if member.sharded_param.grad is None:
                    self._made_up.add(member.sharded_param)
        # Earlier micro-batches' gradients wait in the reducing dtype, and older torch refuses a mix.
        older = [member for member in members if hasattr(member, "to_accumulated_grad_if_needed")]
        if any(member.unsharded_accumulated_grad is not None for member in older):
            for member in older:
                member.accumulate_unsharded_grad_if_needed()
                member.to_accumulated_grad_if_needed()


def was_replaced(param: torch.Tensor) -> bool:
    """Whether it is from before its model was sharded."""
    return _REPLACED in vars(param)


def _outside_inference_mode(gather: Callable[[], None]) -> None:
    """Gathered weights are made once, and would be no use for training if made in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            gather()
    else:
        gather()
