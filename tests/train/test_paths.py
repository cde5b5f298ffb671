"""A resume from another directory or host, after a move, and from a record that lacks options."""

import os
import shutil

import pytest

from tests.support import RELEASED
from tests.support.command import run, train
from tests.support.recipes import run_recipe
from tests.train.commands import summary_of, thinwire
from thinwire.errors import InputError
from thinwire.recipes import neox_options
from thinwire.train.folder import Program, RunFolder
from thinwire.train.paths import model_identity
from thinwire.train.run_record import RunRecord

STOPPED = RELEASED / "stopped-runs"
PROGRAM = Program("test", ["model"], (), ["data"])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current directory. Beside it is "else", whose model and text have the same names but differ."""
    for name in ("project", "else"):
        shutil.copytree(STOPPED / ("gpt2" if name == "project" else "gpt-neox"), tmp_path / name / "gpt2")
    shutil.copy(STOPPED / "text.txt", tmp_path / "project")
    (tmp_path / "else/text.txt").write_text("another text")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def record(project):
    (project / "out/checkpoint-1").mkdir(parents=True)
    options = {"model": "gpt2", "data": ["*.txt"]}
    RunFolder("out", PROGRAM).write_record(RunRecord("test", options, {"data": "01"}))
    return options


def test_recorded_paths_win_over_those_of_another_directory(project, monkeypatch):
    assert record(project) == RunFolder("out", PROGRAM).resume_options({})
    monkeypatch.chdir("../else")
    folder = RunFolder("../project/out", PROGRAM)
    assert folder.resume_options({}) == {"model": f"{project}/gpt2", "data": [f"{project}/*.txt"]}
    for same in ("../project/gpt2", str(shutil.copytree(project / "gpt2", "copy"))):
        assert folder.resume_options({"model": same})["model"] == same
    for other in ("gpt2", "someone/model"):
        with pytest.raises(InputError, match="holds a run with --model"):
            folder.resume_options({"model": other})


def test_a_moved_project_resumes_and_a_path_that_is_gone_is_named(project, tmp_path, monkeypatch):
    options = record(project)
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert RunFolder("out", PROGRAM).resume_options({}) == options
    monkeypatch.chdir(tmp_path)
    folder = RunFolder("moved/out", PROGRAM)
    with pytest.raises(InputError, match=r"--model .*project/gpt2 in its record.*give --model"):
        folder.resume_options({})
    with pytest.warns(match="is gone"), pytest.raises(InputError, match=r"in its record.*give --data"):
        folder.resume_options({"model": "moved/gpt2"})


def test_hosts_know_a_model_by_its_files_and_not_by_its_path(project):
    copy = shutil.copytree("gpt2", project / "copy")
    (copy / "README.md").write_text("notes")
    assert model_identity("gpt2") == model_identity(str(copy))
    weights = (copy / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(weights[: len(weights) // 2].ljust(len(weights), b"\1"))
    assert model_identity("gpt2") != model_identity(str(copy))
    assert model_identity("someone/model") == "someone/model"


def test_train_resumes_a_local_model_from_another_directory(crowd, project):
    run(crowd, project, "--model gpt2 --context 8 --out out --steps 1")
    elsewhere, out = project / "../else", "--out ../project/out"
    [text] = run(crowd, elsewhere, f"{out} --steps 2 --model ../project/gpt2 --data ../project/text.txt")
    assert "resuming at step 1/2" in text and "--model" not in text
    thinwire("train", "--out", "out", "--steps", 3, "--workers", 1, "--device", "cpu")
    assert summary_of(project / "out")["steps"] == 3


def test_a_recipe_resumes_a_local_model_from_another_directory(project, monkeypatch):
    flags = "--model_name_or_path gpt2 --train_file text.txt --block_size 16 --do_train --use_cpu"
    run_recipe("run_clm", f"{flags} --output_dir out --max_steps 1")
    monkeypatch.chdir("../else")
    for steps, more in [(2, ""), (3, "--model_name_or_path ../project/gpt2")]:
        trainer, notices = run_recipe("run_clm", f"--output_dir ../project/out --max_steps {steps} {more}")
        assert trainer.state.global_step == steps and f"checkpoint-{steps - 1}" in notices
        assert "no record" not in notices


def test_version_1_takes_paths_that_end_with_its_own(project):
    program = Program("run_clm", ["model_name_or_path"], (), ["train_file"])
    folder = RunFolder(str(shutil.copytree(STOPPED / "clm-adamw", "../old")), program)
    shutil.move("gpt2", "../gpt2")
    given = {"model_name_or_path": "../gpt2", "train_file": [shutil.move("text.txt", "../text.txt")]}
    assert given.items() <= folder.resume_options(given).items()
    with pytest.raises(InputError, match=r"--train_file text\.txt in its record"):
        folder.resume_options({})


def test_version_1_asks_for_the_inputs_that_it_lacks(refused, project):
    line = refused("train", "--device", "cpu", "--out", shutil.copytree(STOPPED / "train-vote", "old"))
    assert "has no record of --data" in line and "choose another" not in line
    with pytest.raises(InputError, match="has no record of --model_name_or_path, --train_file: repeat"):
        neox_options.parse(["--output_dir", str(STOPPED / "neox")])


def train_on_own_copy(folder, steps):
    """Each rank's first start names a copy of its own, and later ones take their paths from the record."""
    flags = f"--context 8 --model copy{os.environ['RANK']}" if steps == 1 else ""
    return train(folder, f"--out out --steps {steps} {flags}", ())


def test_workers_agree_on_a_model_that_each_has_at_its_own_path(crowd, project):
    for rank in range(2):
        shutil.copytree("gpt2", f"copy{rank}")
    for steps in (1, 2):
        crowd.found(2, train_on_own_copy, project, steps)
        assert [status for status, _ in crowd.results()] == [0, 0]
    assert summary_of(project / "out")["steps"] == 2
