"""What the last release stored goes on from where it stopped. README.md says how the files were made."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import thinwire
from tests.released import library
from tests.support import RELEASED
from tests.support.interpreters import forked
from tests.support.ranks import raw_bytes, run_ranks, same_bits

STOPPED = RELEASED / "stopped-runs"
COMMANDS = json.loads((STOPPED / "commands.json").read_text())
STEPS_LEFT = {"train-vote": 53, "train-elastic": 52, "train-local": 54, "train-sharded": 58}
STEPS_LEFT |= {"clm-vote": 5, "clm-adamw": 5, "sft-vote": 5, "neox": 3}


@pytest.mark.parametrize("name", library.OPTIMIZERS)
def test_a_checkpoint_resumes_to_the_bits_of_the_releases_unbroken_run(name):
    folder = RELEASED / "library" / name

    def worker(rank, group):
        model, optimizer = library.build(name, group, seed=9)
        assert thinwire.load(folder, model, optimizer) == {"rank": rank}
        assert optimizer.steps == library.SAVED_AT
        library.train(model, optimizer, rank, library.STEPS)
        return library.tensors(model, optimizer)

    for rank, ours in enumerate(run_ranks(library.WORKERS, worker)):
        theirs = load_file(folder / f"end-{rank}.safetensors")
        if name == "muon":  # another CPU may flip a sign that was near zero
            assert (ours.pop("1.weight") == theirs.pop("1.weight")).float().mean() > 0.8
        assert ours.keys() == theirs.keys()
        assert [key for key in theirs if not same_bits([ours[key]], [theirs[key]])] == []


def resume(folder, command):
    """Returns the number of steps, and by parameter the bytes of each tensor that the first step found."""
    optimizers, found = [], []

    def note(optimizer, *_):
        for param in () if optimizers else (p for group in optimizer.param_groups for p in group["params"]):
            tensors = [param, *(t for t in optimizer.state.get(param, {}).values() if torch.is_tensor(t))]
            found.append([raw_bytes(getattr(t, "to_local", t.detach)()) for t in tensors if t.dim()])
        optimizers.append(optimizer)

    register_optimizer_step_pre_hook(note)
    warnings.simplefilter("default")  # a resume gives notices
    os.chdir(folder)
    sys.argv = command.split()
    with pytest.raises(SystemExit) as ending:
        runpy.run_module(sys.argv[0], run_name="__main__")
    assert not ending.value.code
    return optimizers.count(optimizers[0]), found


def stored_bytes(name, rank):
    """Of every tensor in the run's checkpoint, but for those of the other worker's own file."""
    files = STOPPED.glob(f"{name}/checkpoint*/**/*.safetensors")
    tensors = [t for path in files if path.stem != f"worker-0000{1 - rank}" for t in load_file(path).values()]
    for path in STOPPED.glob(f"{name}/checkpoint*/optimizer.pt"):
        tensors += [t for state in torch.load(path)["state"].values() for t in state.values()]
    return set(map(raw_bytes, tensors))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_finishes_a_stopped_run_from_its_stored_tensors(crowd, tmp_path, name):
    shutil.copytree(STOPPED, tmp_path, dirs_exist_ok=True)
    crowd.found(2, resume, tmp_path, COMMANDS[name])
    for rank, (steps, found) in enumerate(crowd.results()):
        stored = stored_bytes(name, rank)
        assert steps == STEPS_LEFT[name]
        assert found and all(len(tensors) >= 2 and stored.issuperset(tensors) for tensors in found)


@forked()
def test_a_resume_names_the_options_that_the_release_did_not_record(tmp_path):
    shutil.copytree(STOPPED, tmp_path, dirs_exist_ok=True)
    command = [sys.executable, "-m", *COMMANDS["neox"].split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True)
    [notice] = [line for line in done.stderr.splitlines() if "has no record of" in line]
    assert "--max_steps" in notice and "--per_device_train_batch_size" in notice
    assert "--learning_rate" not in notice and "--train_file" not in notice
