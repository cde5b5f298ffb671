"""The job of `thinwire train`: a causal language model, built in or from Hugging Face, on a text."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from thinwire._utils.console import say
from thinwire._utils.processes import RESTARTS_VARIABLE, is_first_on_host
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, ThinwireError, first_line
from thinwire.train.flags import options_of
from thinwire.train.launcher import Ending, LaunchOptions, Worker, has_launcher, launch, under_torchrun
from thinwire.train.launcher.contact import find_run
from thinwire.train.launcher.meeting import check_joiner
from thinwire.train.lm import joining
from thinwire.train.lm.inputs import prepare
from thinwire.train.lm.job import LanguageModelJob
from thinwire.train.lm.options import TrainOptions, run_folder
from thinwire.train.lm.sampling import sample
from thinwire.train.loop import TrainingLoop

__all__ = ["TrainOptions", "sample", "train"]

_AT_IDLE_HUB = "at-idle-hub"  # a file in the scratch folder, while the workers are meant to begin the run


def train(flags: dict[str, Any], command: Sequence[str]) -> int:
    """Returns the exit status. `flags` are those that were given, and `command` is as for `launch`."""
    if flags.get("join") is None or has_launcher():  # which has added the run's flags to the command
        return _launch(TrainOptions.from_flags(flags), command)
    own = LaunchOptions(**{e.name: flags[e.name] for e in options_of(LaunchOptions) if e.name in flags})
    check_joiner(flags["join"], own.listen, own.announce)
    while (report := find_run(flags["join"], own.timeout)) is None:
        options = TrainOptions.from_flags(flags)
        if is_first_on_host():
            say(f"no run is going on at the hub {own.join}, so this machine begins one, with its own options")
        if (status := _launch(options, command, at_idle_hub=not under_torchrun())) != Ending.TOO_LATE:
            return status
        say("another machine has begun the run meanwhile, so this one takes that run's options")
    taken = joining.flags_from_run(flags, report["description"])
    try:
        options = TrainOptions.from_flags(flags | taken)
    except InputError as error:
        raise InputError(f"with the options of the run at {own.join}, {error}") from None
    run_folder(options.out, None).protect_from(report, options.save_every)
    return _launch(options, [*command, *joining.as_words(taken)])


def _launch(options: TrainOptions, command: Sequence[str], *, at_idle_hub: bool = False) -> int:
    def prepare_scratch(scratch: Path) -> None:
        prepare(options, scratch)
        if at_idle_hub:
            (scratch / _AT_IDLE_HUB).touch()

    def work(worker: Worker) -> Ending:
        if isinstance(group := worker.group, ElasticGroup):
            folder, was_idle = run_folder(options.out, None), (worker.scratch / _AT_IDLE_HUB).exists()
            saved = folder.saved_step()
            has_restarted = os.environ.get(RESTARTS_VARIABLE, "0") != "0"
            if group.is_member:
                group.describe(joining.describe_run(options, max(group.share("the saved steps", saved))))
            elif options.join and (was_idle or (saved and has_restarted)):  # a run that `train` has not seen
                report = find_run(options.join, options.timeout)
                if was_idle and not (report and joining.is_run_of(options, report)):
                    return Ending.TOO_LATE
                if report:
                    folder.protect_from(report, options.save_every)
            worker.introduce_run("train", joining.local_inputs(options))
        try:
            return TrainingLoop(LanguageModelJob(options, worker)).run()
        except torch.OutOfMemoryError as error:
            remedy = "lower --batch-size and raise --accumulation" + ", or add --offload" * (
                not options.offload
            )
            raise ThinwireError(f"the GPU is out of memory: {remedy}. {first_line(error)}") from error

    return launch(options, command, work, prepare_scratch)
