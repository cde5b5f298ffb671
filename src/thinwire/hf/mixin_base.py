"""The base of the mixins: a Trainer to the type checker, and no Trainer at run time.

So a mixin can stand before any Trainer class, and `super()` reaches that class.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinwire.elastic import ElasticGroup

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):
    group: ElasticGroup | None = None  # None means torch's default process group
    _resumed_from: Path | None = None


@contextlib.contextmanager
def overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Gives attributes other values for the length of a block."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
