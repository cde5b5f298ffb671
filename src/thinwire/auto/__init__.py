"""`auto_accelerate`: picks a way to train that suits the model, the memory and the links, and applies it."""

from thinwire.auto.api import auto_accelerate
from thinwire.auto.apply.api import Result
from thinwire.auto.apply.module_replace import register_replace_pair
from thinwire.auto.strategy import Strategy

__all__ = ["Result", "Strategy", "auto_accelerate", "register_replace_pair"]
