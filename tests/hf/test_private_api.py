"""The trainers use other libraries' private names in one file, which lists them."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest
from accelerate import Accelerator, PartialState
from accelerate.data_loader import DataLoaderShard, DataLoaderStateMixin
from peft import PeftModel
from torch.optim.lr_scheduler import ChainedScheduler
from transformers import Trainer, TrainingArguments
from transformers.integrations import WandbCallback
from trl import DPOTrainer, SFTTrainer

from thinwire.hf import private_api

FILE = Path(private_api.__file__)
LISTED = re.findall(r"^    (\w+)\.(_\w+): \S", private_api.__doc__, re.MULTILINE)
OWNERS = (
    *(Trainer, TrainingArguments, WandbCallback, SFTTrainer, DPOTrainer, PeftModel, ChainedScheduler),
    *(Accelerator, PartialState, DataLoaderShard, DataLoaderStateMixin),
)
FIELDS = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.keyword: "arg", ast.arg: "arg"}
FIELDS |= {ast.alias: "name", ast.Constant: "value", ast.Name: "id"}


def private_name(node):
    name = getattr(node, FIELDS.get(type(node), ""), None)
    return name if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name) else None


def private_names(source):
    return set(filter(None, map(private_name, ast.walk(ast.parse(source)))))


@pytest.fixture(scope="module")
def of_libraries():
    return {owner.__name__: private_names(textwrap.dedent(inspect.getsource(owner))) for owner in OWNERS}


def foreign_names(source, of_libraries):
    """Those that a library's class has too, and any that is imported, in a string, or not on `self`."""
    found = private_names(source) & set().union(*of_libraries.values())
    for node in filter(private_name, ast.walk(ast.parse(source))):
        is_of_another = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()")
        if is_of_another or isinstance(node, ast.Constant | ast.alias):
            found.add(private_name(node))
    return found


@pytest.mark.parametrize(
    "source",
    ["trainer._new", "self._train_batch_size", "def _wrap_model(): 0", "f(x, '_new')", "from a import _new"],
)
def test_each_kind_of_use_is_found(of_libraries, source):
    assert len(foreign_names(source, of_libraries)) == 1


def test_no_other_file_uses_a_private_name(of_libraries):
    found = {path: foreign_names(path.read_text(), of_libraries) for path in FILE.parent.rglob("*.py")}
    assert {path.name: names for path, names in found.items() if names and path != FILE} == {}


def test_the_list_is_what_the_file_uses(of_libraries):
    assert foreign_names(FILE.read_text(), of_libraries) == {name for _, name in LISTED}


def test_the_installed_libraries_have_every_listed_name(of_libraries):
    of_dpo = [("DPOTrainer", name) for owner, name in LISTED if owner == "SFTTrainer"]
    assert [(owner, name) for owner, name in LISTED + of_dpo if name not in of_libraries[owner]] == []
    hooks = [name for name, value in vars(private_api.PrivateHooks).items() if inspect.isfunction(value)]
    assert hooks and [name for name in hooks if not hasattr(Trainer, name)] == []
