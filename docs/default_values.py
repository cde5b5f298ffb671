"""A Griffe extension: a signature shows `lr=0.003`, where the source says `lr=DEFAULT_LR`."""

import importlib
from typing import Any

import griffe


class DefaultValues(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            if isinstance(default := parameter.default, griffe.ExprName) and default.name.isupper():
                parameter.default = repr(getattr(importlib.import_module(func.module.path), default.name))
