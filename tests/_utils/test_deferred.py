import copy

import pytest
import torch

from thinwire._utils.deferred import deferred, loadable_by

VALUES = torch.arange(2.0**15).view(128, 256)


def test_values_are_made_for_each_use_and_never_for_the_shape():
    made = []
    tensor = deferred(VALUES, lambda: made.append(1) or VALUES.clone())
    assert (tensor.shape, tensor.dtype, tensor.nbytes, tensor.numel()) == (
        (128, 256),
        VALUES.dtype,
        2**17,
        2**15,
    )
    assert not made
    uses = [tensor.detach(), tensor.to("cpu"), torch.empty(128, 256).copy_(tensor), torch.cat([tensor])]
    uses.append(copy.deepcopy(tensor))
    assert len(made) == len(uses) and all(type(use) is torch.Tensor and use.equal(VALUES) for use in uses)


@pytest.mark.parametrize("use", [lambda t: t.add_(1), lambda t: t.__setitem__(0, 1), lambda t: t.data_ptr()])
def test_a_write_is_refused_and_not_lost(use):
    with pytest.raises(TypeError, match="memory of its own"):
        use(deferred(VALUES, VALUES.clone))


def test_no_optimizer_is_left_with_one():
    class Keeping(torch.optim.SGD):
        def load_state_dict(self, state_dict):
            self.state[param] = state_dict["state"][0]

    param = torch.nn.Parameter(VALUES.clone())
    for optimizer in (torch.optim.SGD([param]), Keeping([param])):
        saved = {**optimizer.state_dict(), "state": {0: {"momentum_buffer": deferred(VALUES, VALUES.clone)}}}
        optimizer.load_state_dict(loadable_by(optimizer, saved))
        assert optimizer.state[param]["momentum_buffer"].add_(1).equal(VALUES + 1)
