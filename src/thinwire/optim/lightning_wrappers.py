"""Makes Lightning's optimizer wrappers act on the optimizer that they wrap. Lightning need not be installed.

A wrapper gives itself a class that inherits from the optimizer's. So `wrapper.sync()` would run with the
wrapper as `self`, find the class's defaults in place of the optimizer's attributes, and open a second
exchange beside the real one.
"""

from typing import Any

_WRAPPERS = ("LightningOptimizer", "_FabricOptimizer")


def forward_if_wrapper(kind: Any) -> None:
    """For each new subclass of an optimizer. A wrapper keeps only the names that it defines itself."""
    if (wrapper := kind.__bases__[0]).__name__ not in _WRAPPERS:
        return

    def is_own(self: Any, name: str) -> bool:
        return name.startswith("__") or name in vars(wrapper) or name in vars(self)

    def get(self: Any, name: str) -> Any:
        return object.__getattribute__(self, name) if is_own(self, name) else getattr(self.optimizer, name)

    def put(self: Any, name: str, value: Any) -> None:
        if is_own(self, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.optimizer, name, value)

    kind.__getattribute__, kind.__setattr__ = get, put
