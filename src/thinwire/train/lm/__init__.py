"""The job of `thinwire train`: a causal language model, built in or from Hugging Face, on a text."""

from collections.abc import Sequence
from functools import partial

from thinwire.train.launcher import Ending, Worker, launch
from thinwire.train.lm.inputs import prepare
from thinwire.train.lm.job import LanguageModelJob
from thinwire.train.lm.options import TrainOptions
from thinwire.train.lm.sampling import sample
from thinwire.train.loop import TrainingLoop

__all__ = ["TrainOptions", "sample", "train"]


def train(options: TrainOptions, command: Sequence[str]) -> int:
    """Returns the exit status. `command` is as for `launch`."""

    def work(worker: Worker) -> Ending:
        return TrainingLoop(LanguageModelJob(options, worker)).run()

    return launch(options, command, work, partial(prepare, options))
