"""Runs on numbered rows, which tell what each step was trained on."""

import contextlib
import math
import warnings

from datasets import Dataset

import thinwire
from tests.hf.trainers import build
from tests.support.fleet import free_address
from thinwire.errors import ThinwireWarning

ROWS = 30


def numbered_rows(shards=0):
    blocks = [[row] * 4 for row in range(ROWS)]
    rows = Dataset.from_dict({"input_ids": blocks, "labels": blocks})
    return rows.to_iterable_dataset(shards).shuffle(seed=1, buffer_size=5) if shards else rows


def run(folder, checkpoint=None, *, shards=0, elastic=False, **options):
    """Returns the rows of each step, and the trainer."""
    steps = {}
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was saved by", ThinwireWarning)
        extra = {}
        if elastic:
            extra["group"] = stack.enter_context(thinwire.ElasticGroup(free_address(), rank=0, world_size=1))
        options = {"data": numbered_rows(shards), "logging_steps": 1, **options}
        trainer = build("plain", folder, extra=extra, **options)
        step = trainer.training_step

        def noting(model, inputs, *args):
            steps.setdefault(trainer.state.global_step + 1, []).extend(inputs["input_ids"][:, 0].tolist())
            return step(model, inputs, *args)

        trainer.training_step = noting
        trainer.train(checkpoint and str(checkpoint))
    return steps, trainer


def rows_of(steps, last=math.inf):
    return [row for step, rows in steps.items() if step <= last for row in rows]
