"""The searches of the heap and the call stack, and the registry."""

import ast
import gc
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import thinwire
from thinwire._utils import introspection

TRICKS = re.compile(
    r"gc\.get_(objects|referrers)|from gc import|_getframe|currentframe|inspect\.stack|walk_stack"
    r"|\.f_(back|locals|globals)\b|__subclasses__|_global_optimizer_"
)


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def drop_in_a_cycle(thing):
    cycle = [thing]
    cycle.append(cycle)


def test_no_other_module_searches_the_heap_or_the_stack():
    files = Path(thinwire.__file__).parent.rglob("*.py")
    assert [file for file in files if TRICKS.search(file.read_text())] == [Path(introspection.__file__)]


def has_a_registry(source):
    """A module or class that holds objects weakly, which is how one keeps track of all of their kind."""
    scopes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Module | ast.ClassDef)]
    variables = [
        node for scope in scopes for node in scope.body if isinstance(node, ast.Assign | ast.AnnAssign)
    ]
    containers = [node for node in variables if isinstance(node.value, ast.Call | ast.List | ast.Dict)]
    return any(re.search(r"Weak[A-Z]|weakref", ast.unparse(node)) for node in containers)


def test_no_other_module_keeps_a_registry():
    root = Path(thinwire.__file__).parent
    found = {
        file.relative_to(root).as_posix() for file in root.rglob("*.py") if has_a_registry(file.read_text())
    }
    # The step hooks hold only those that call them, and a transport only its own sockets and buffers.
    assert {name for name in found if not name.startswith("comm/")} == {
        "_utils/introspection.py",
        "_utils/step_hooks.py",
    }


def test_the_registry_gives_the_live_parts_that_are_asked_for():
    class Part:
        def __init__(self, number):
            self.number = number
            introspection.register(self)

    parts = [Part(number) for number in range(4)]
    del parts[2]
    assert introspection.registered(Part, lambda part: part.number % 2 == 0) == [parts[0]]


def test_only_the_outermost_live_schedulers_of_that_optimizer_are_found(no_automatic_collection):
    ours, other = (torch.optim.SGD(nn.Linear(1, 1).parameters()) for _ in range(2))
    drop_in_a_cycle(lr_scheduler.StepLR(ours, 1))
    plateau, foreign = lr_scheduler.ReduceLROnPlateau(ours), lr_scheduler.StepLR(other, 1)
    chained = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(ours, 1), lr_scheduler.ConstantLR(ours)])
    assert introspection.schedulers_of(ours) == [chained, plateau]
    assert introspection.schedulers_of(other, ours) == [foreign, chained, plateau]


def test_a_dropped_optimizer_does_not_hide_a_replaced_parameter(no_automatic_collection):
    model = nn.Linear(2, 2)
    optimizer = thinwire.Lion(model.parameters())
    model.bias = nn.Parameter(torch.zeros(2))
    drop_in_a_cycle(torch.optim.SGD([model.bias]))
    with pytest.raises(thinwire.ThinwireError, match="bias was replaced"):
        optimizer.step()
