"""The Async trainers save and resume. Functions named `on_...` run in worker processes."""

import shutil
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.hf.trainers import CHECKPOINTING, build, dataset, outcome
from tests.support import tiny
from tests.support.ranks import momenta
from thinwire.errors import CheckpointError, ThinwireWarning
from thinwire.hf import AsyncTrainer


def on_resuming(rank, kind, folder, options):
    options = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2, **options}
    weights = options.pop("weights", torch.float32)
    if options.pop("streamed", False):
        options["data"] = dataset(kind).to_iterable_dataset()
    unbroken = build(kind, folder, model=tiny.model().to(weights), **options)
    unbroken.train()
    resumed = build(kind, folder / "again", model=tiny.model().to(weights), **options)
    resumed.train(str(folder / "checkpoint-3"))
    assert outcome(resumed) == outcome(unbroken) and resumed.optimizer.optimizer.steps == 6
    assert all(momentum.any() for momentum in momenta(resumed.optimizer))
    return outcome(resumed)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("plain", {}),
        ("plain", {"streamed": True, "weights": torch.bfloat16}),
        ("sft", {"lora": True, CHECKPOINTING: True, "bf16": True}),
        ("dpo", {"lora": True, CHECKPOINTING: True}),
    ],
    ids=str,
)
def test_resume_is_exact_for_every_workers_momentum(pair, tmp_path, kind, options):
    (weights, moments), (other_weights, other_moments) = pair(on_resuming, kind, tmp_path, options)
    assert weights == other_weights and moments != other_moments
    assert not [*tmp_path.rglob("*.pt"), *tmp_path.rglob("*.pth")]


def test_a_checkpoint_keeps_the_arguments_as_they_were_given(tmp_path):
    build("plain", tmp_path, max_steps=1, save_strategy="steps", save_total_limit=3).train()
    args = torch.load(tmp_path / "checkpoint-1/training_args.bin", weights_only=False)
    assert (args.save_total_limit, args.save_only_model, args.save_on_each_node) == (3, False, False)


def test_a_checkpoint_of_the_stock_trainer_is_refused_for_its_lack_of_momentum(tmp_path):
    build("plain", tmp_path, votes=False, max_steps=1, save_strategy="steps").train()
    with pytest.raises(CheckpointError, match="no momentum to resume with"):
        build("plain", tmp_path).train(True)


def on_separate_disks(rank, folder):
    folder, options = folder / str(rank), {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}

    def trainer():
        built = build("plain", folder, **options)
        built.args.distributed_state.local_process_index = 0  # as the first worker of its own host
        return built

    with pytest.warns(ThinwireWarning, match="share no disk"):
        (unbroken := trainer()).train()
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint-4", "checkpoint-6"]
    if rank == 1:  # as a kill in mid-save leaves it
        (folder / "checkpoint-6/trainer_state.json").write_text("{")
    with pytest.warns(ThinwireWarning) as caught:
        (resumed := trainer()).train(resume_from_checkpoint=True)
    assert "checkpoint-6 in" in str(caught[0].message)
    assert outcome(resumed) == outcome(unbroken) and resumed.optimizer.optimizer.stats.bytes_sent > 0


def test_hosts_without_a_shared_disk_resume_from_the_newest_checkpoint_that_all_have(pair, tmp_path):
    pair(on_separate_disks, tmp_path)


class SlowHost(AsyncTrainer):
    def save_model(self, *args, **kwargs):
        super().save_model(*args, **kwargs)
        if self.args.process_index == 1 and self.state.global_step == 4:
            time.sleep(1)
            assert Path(self.args.output_dir, "checkpoint-2/trainer_state.json").exists()


def on_rotating(rank, folder):
    trainer = build("plain", folder, save_strategy="steps", save_steps=2, save_total_limit=1, max_steps=4)
    trainer.__class__ = SlowHost
    trainer.train()


def on_failing_to_resume(rank, folder, match):
    with pytest.raises(CheckpointError, match=match):
        build("plain", folder).train(resume_from_checkpoint=True)


def test_rotation_waits_for_all_and_a_missing_file_is_never_passed_over(pair, tmp_path):
    pair(on_rotating, tmp_path)
    [checkpoint] = tmp_path.iterdir()
    assert AutoModelForCausalLM.from_pretrained(checkpoint).config.n_embd == 32
    with pytest.warns(ThinwireWarning, match="saved by 2 workers and is loaded by 1"):
        assert build("plain", tmp_path / "alone").train(str(checkpoint)).global_step == 6
    next(checkpoint.rglob("worker-00001.safetensors")).unlink()
    pair(on_failing_to_resume, tmp_path, "worker-00001.safetensors is missing")
    shutil.rmtree(checkpoint / "thinwire")
    pair(on_failing_to_resume, tmp_path, "no momentum to resume")
