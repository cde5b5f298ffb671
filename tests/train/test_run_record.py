"""The records that the last release wrote, against the commands that made them."""

import json

import pytest

from tests.support import RELEASED
from thinwire.errors import InputError
from thinwire.train.folder import Program, RunFolder
from thinwire.train.run_record import RunRecord, read_record

STOPPED = RELEASED / "stopped-runs"


@pytest.mark.parametrize(
    ("name", "program", "options"),
    [
        ("train-vote", "thinwire train", {"width": 4, "steps": 60, "batch_size": 2, "lr": 2e-3}),
        ("train-local", "thinwire train", {"optimizer": "local", "sync_interval": 4, "lr": 8e-3}),
        ("neox", "finetune_neox", {"block_size": 16, "learning_rate": 0.01, "max_grad_norm": 1.0}),
        ("clm-adamw", "run_clm", {"lion": False, "max_steps": 8, "save_steps": 3, "learning_rate": 0.01}),
        ("sft-vote", "sft_llama2", {"lora_r": 2, "async_grad": True, "per_device_train_batch_size": 2}),
    ],
)
def test_version_1_gives_the_options_of_its_command(name, program, options):
    record = RunFolder(str(STOPPED / name), Program(program, (), ())).resumed()
    assert record.program == program and options.items() <= record.options.items()


def test_a_record_comes_back_from_its_file_and_from_a_checkpoints_extra(tmp_path):
    record = RunRecord("test", {"betas": [0.9, 0.95], "model": None}, {"data": "01"}, 5.5)
    RunFolder(str(tmp_path), Program("test", (), ())).write_record(record)
    assert read_record(tmp_path) == record == RunRecord.from_extra({"record": record.to_json()})
    assert RunRecord.from_extra({"epoch": 3}) is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", {"format": "thinwire run", "version": 3}, "version 3: upgrade"),
        ("recipe.json", {"version": 2}, "version 2: upgrade"),
        ("run.json", {"format": "thinwire run", "version": 1, "identity": {}}, "it lacks model"),
        ("run.json", {"format": "mine", "version": 1}, "not written by thinwire"),
        ("run.json", [], "damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"{name} .*{cause}"):
        read_record(tmp_path)
