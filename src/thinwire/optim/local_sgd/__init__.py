"""Local SGD and DiLoCo. `optimizer` is the public face, and `step` says what happens when."""

from thinwire.optim.local_sgd.optimizer import LocalSGD

__all__ = ["LocalSGD"]
