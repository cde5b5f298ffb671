"""Damaged, unfinished and failed saves. Functions named `on_...` run in worker processes."""

import errno
import os
import resource
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import transformers
from transformers import AutoModelForCausalLM

import thinwire
from tests.hf.checkpoints.best_model import best_of, zero_the_end
from tests.hf.trainers import bits_of, build
from tests.support import tiny
from thinwire.errors import CheckpointError, ThinwireWarning
from thinwire.recipes import sft_llama2
from thinwire.recipes.trainer_run import TrainerRun

SAVING = {"save_strategy": "steps", "save_steps": 2}
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("lora", "name", "damage"),
    [
        (False, "model.safetensors", zero_the_end),
        (False, "config.json", Path.unlink),
        (False, "checksums.json", Path.unlink),
        (False, "trainer_state.json", lambda path: path.write_text(path.read_text().replace(": 2,", ": 1,"))),
        (False, "trainer_state.json", Path.unlink),
        (True, "adapter_model.safetensors", zero_the_end),
    ],
)
def test_a_resume_names_the_file_that_is_damaged_or_missing(tmp_path, lora, name, damage):
    kind = "sft" if lora else "plain"
    build(kind, tmp_path, lora=lora, max_steps=2, **SAVING).train()
    damage(tmp_path / "checkpoint-2" / name)
    with pytest.raises(CheckpointError, match=f"checkpoint-2/{name}"):
        build(kind, tmp_path, lora=lora).train(True)


def half_written(folder, **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "model.safetensors").write_bytes(b"half")
    raise FULL


def test_a_failed_save_leaves_the_checkpoint_and_the_model_that_it_would_replace(tmp_path):
    options = {**SAVING, "max_steps": 2, "save_total_limit": 1}
    (first := build("plain", tmp_path, **options)).train()
    first.save_model()
    before = names_in(tmp_path)
    second = build("plain", tmp_path, model=tiny.model(seed=1), **options)
    second.model.save_pretrained = half_written
    with pytest.raises(CheckpointError, match="checkpoint-2 could not be written: .*No space"):
        second.train()
    with pytest.raises(OSError, match="No space"):
        second.save_model()
    assert names_in(tmp_path) == before
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        assert bits_of(AutoModelForCausalLM.from_pretrained(folder).parameters()) == bits_of(
            first.model.parameters()
        )


def test_an_unfinished_copy_takes_no_place_among_the_checkpoints_and_stays(tmp_path):
    build("plain", tmp_path, max_steps=2, **SAVING).train()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-9")
    (tmp_path / "checkpoint-9/trainer_state.json").unlink()
    with pytest.warns(ThinwireWarning, match="checkpoint-9 in"):
        build("plain", tmp_path, save_total_limit=2, **SAVING).train(True)
    assert names_in(tmp_path) == ["checkpoint-4", "checkpoint-6", "checkpoint-9"]


def on_being_killed_in_a_save(folder):
    with mock.patch.object(transformers.TrainerState, "save_to_json", lambda *_: os._exit(1)):
        build("plain", folder, **SAVING).train()


def test_the_debris_of_a_killed_save_goes_at_the_next(crowd, tmp_path):
    crowd.start({}, on_being_killed_in_a_save, [tmp_path])
    assert crowd.results() == (None,) and list(tmp_path.rglob("model.safetensors"))
    assert not list(tmp_path.glob("checkpoint-*"))
    build("plain", tmp_path, max_steps=2, **SAVING).train()
    assert names_in(tmp_path) == ["checkpoint-2"]


def on_a_full_disk(folder):
    with thinwire.ElasticGroup.from_env() as group, pytest.MonkeyPatch.context() as patch:
        folder = folder / str(group.rank)
        if group.rank == 0:
            patch.setattr(
                transformers.PreTrainedModel, "save_pretrained", lambda _, to, **__: half_written(to)
            )
        with pytest.warns(ThinwireWarning, match="0/checkpoint-. could not be written: .*No space"):
            best = best_of(folder, lambda best: None, group=group)
        with pytest.warns(ThinwireWarning, match="0/final could not be written"):
            build("plain", folder, extra={"group": group}).save_model(str(folder / "final"))
        return best


def on_resuming_from_the_only_copy(folder):
    with (
        thinwire.ElasticGroup.from_env() as group,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        options = {"optim_args": "optimizer=local_sgd,sync_interval=5", "max_steps": 4}
        trainer = build("plain", folder / str(group.rank), extra={"group": group}, **options)
        trainer.train(True)
    return bits_of(trainer.model.parameters()), " ".join(str(each.message) for each in caught)


@pytest.mark.slow
def test_an_elastic_run_outlives_a_full_disk_and_resumes_from_the_other(crowd, tmp_path):
    crowd.found(2, on_a_full_disk, tmp_path)
    first, second = crowd.results()
    assert first == second and names_in(tmp_path / "1") == ["checkpoint-3", "final"]
    assert not [path for path in (tmp_path / "0").rglob("*") if path.is_file()]
    crowd.found(2, on_resuming_from_the_only_copy, tmp_path)
    (first, notices), (second, _) = crowd.results()
    assert first == second and "copied from worker 1" in notices


def on_a_recipe_that_can_write_nothing(words, folder):
    rank, train = os.environ["RANK"], TrainerRun.train

    def train_without_room(self, *arguments):
        if rank == "0":
            for descriptor in (1, 2):  # they lead to files too
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            sys.dont_write_bytecode = True  # Python would cache a truncated file
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        train(self, *arguments)

    with (
        mock.patch.object(TrainerRun, "train", train_without_room),
        pytest.warns(ThinwireWarning) as caught,
    ):
        trainer = sft_llama2.main([*words, "--output_dir", str(folder / rank)])
    trainer.group.close()
    return trainer.state.global_step, " ".join(str(each.message) for each in caught)


@pytest.mark.slow
def test_an_elastic_recipe_ends_well_when_one_worker_can_write_nothing(crowd, llama, tmp_path):
    data = tiny.save_jsonl(tiny.QUESTIONS, tmp_path / "rows.jsonl")
    words = f"--model_name {llama} --train_file {data} --max_steps 3 --save_steps 2 --seq_length 16"
    words += " --load_in_4bit False --lion --async_grad --elastic"
    crowd.found(2, on_a_recipe_that_can_write_nothing, words.split(), tmp_path)
    for steps, notices in crowd.results():
        assert steps == 3 and f"{tmp_path}/0/checkpoint-2" in notices
    assert {"checkpoint-2", "checkpoint-3", "final_merged_checkpoint"} <= set(names_in(tmp_path / "1"))
    assert not list(tmp_path.glob("0/checkpoint-*"))
