"""Parameters with no dimensions, which FSDP2 refuses since they have no rows to split."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.shards import is_sharded, local, replicated
from thinwire._utils.tensors import upload
from thinwire.sharding.mesh import device_of


class ScalarParameter:
    """A replicated DTensor to the optimizer, like its neighbours, and a plain tensor while the model runs.

    Attributes:
        plain: shares the parameter's memory unless that is offloaded, and collects this rank's own gradient.
    """

    def __init__(self, model: nn.Module, original: nn.Parameter, mesh: DeviceMesh, offload: bool) -> None:
        self._mesh = mesh
        self._places = [
            (module, name)
            for module in model.modules()
            for name, param in module._parameters.items()
            if param is original
        ]
        if is_sharded(original):
            raise ValueError(f"the scalar {self._places[0][1]} is already a DTensor: leave it a plain tensor")
        device = device_of(mesh)
        value = torch.empty_like(original, device=device) if original.is_meta else original.to(device)
        self.param = nn.Parameter(replicated(value.cpu() if offload else value, mesh), original.requires_grad)
        self.plain = nn.Parameter(value.detach(), original.requires_grad)
        self.hide_plain()

    def show_plain(self) -> None:
        self.plain.data = upload(local(self.param).detach(), self.plain.device)
        self.plain.requires_grad_(self.param.requires_grad)
        self._show(self.plain)

    def hide_plain(self) -> None:
        self._show(self.param)

    def add_gradient(self, mean: Tensor) -> None:
        mean = mean.to(local(self.param), copy=True)
        if self.param.grad is None:
            self.param.grad = replicated(mean, self._mesh)
        else:
            local(self.param.grad).add_(mean)

    def _show(self, param: nn.Parameter) -> None:
        for module, name in self._places:
            module._parameters[name] = param


def replicate_scalars(
    model: nn.Module, mesh: DeviceMesh, ignored: set[nn.Parameter], *, offload: bool
) -> list[ScalarParameter]:
    found = [param for param in model.parameters() if param.ndim == 0 and param not in ignored]
    return [ScalarParameter(model, param, mesh, offload) for param in found]
