"""`thinwire train` on folders that lack files, and on disks that are full."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.support.command import TEXT, run
from tests.support.ranks import same_bits
from tests.train.commands import TINY, contents, metrics_of, summary_of

TRAIN = " ".join([*TINY, "--batch-size 2 --eval-tokens 64 --save-every 2"])
RESULTS = ["model.safetensors", "summary.json"]
FULL = 10_000  # bytes in a file: the text fits, but no weights, and only 40 rows of metrics


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


def remove(out, patterns):
    for path in [path for pattern in patterns for path in out.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("lacking", "cause"),
    [
        (["checkpoint/*/manifest.json"], "manifest.json"),
        (["checkpoint/*/manifest.json", *RESULTS], "manifest.json"),
        (["checkpoint/*/manifest.json", *RESULTS, "run.json", "metrics.jsonl"], "manifest.json"),
        (["checkpoint/*/shared.safetensors"], "shared.safetensors is missing"),
        (["checkpoint"], "no run to resume"),
        (["checkpoint", *RESULTS], "goes up to step 3"),
        (["run.json"], "run.json is missing"),
    ],
    ids=str,
)
def test_an_unfinished_copy_is_named_and_kept(crowd, folder, lacking, cause):
    run(crowd, folder, f"{TRAIN} --out out --steps 3")
    remove(folder / "out", lacking)
    before, status = contents(folder), 1 if "/" in lacking[0] else 2  # it fails, or is refused
    assert cause in run(crowd, folder, f"{TRAIN} --out out --steps 5", status=status)[0]
    assert contents(folder) == before


def test_a_run_that_ended_before_its_first_checkpoint_says_that_it_starts_again(crowd, folder):
    run(crowd, folder, f"{TRAIN} --out out --steps 1")
    remove(folder / "out", ["checkpoint", *RESULTS])
    assert "it starts again" in run(crowd, folder, f"{TRAIN} --out out --steps 1")[0]


def test_a_missing_model_is_written_again(crowd, folder):
    run(crowd, folder, f"{TRAIN} --out out --steps 1")
    model = (folder / "out/model.safetensors").rename(folder / "kept")
    run(crowd, folder, f"{TRAIN} --out out --steps 1")
    assert same_bits(load_file(model).values(), load_file(folder / "out/model.safetensors").values())


def test_what_a_killed_last_checkpoint_left_is_removed(crowd, folder):
    (debris := folder / "out/checkpoint/.rescue-0123abcd").mkdir(parents=True)
    run(crowd, folder, f"{TRAIN} --out out --steps 1")
    assert not debris.exists()


def test_a_resume_compares_data_by_content(crowd, folder):
    run(crowd, folder, f"{TRAIN} --out out --steps 1")
    shutil.copy(folder / "text.txt", folder / "moved.txt")
    (folder / "text.txt").write_text(TEXT.replace("make", "take"))
    assert "other data" in run(crowd, folder, f"{TRAIN} --out out --steps 2", status=2)[0]
    assert "resuming at step 1" in run(crowd, folder, f"{TRAIN} --out out --steps 2 --data moved.txt")[0]


@pytest.mark.parametrize(("flags", "shards"), [("", 1), ("--optimizer local", 1), ("--shard 2", 2)])
def test_when_the_leaders_disk_is_full_the_others_save_and_write_the_results(crowd, folder, flags, shards):
    command = f"{TRAIN} {flags} --elastic --steps 50 --save-every 20 --out out{{rank}}"
    texts = run(crowd, folder, command, workers=2 * shards, file_limits=[FULL])
    assert all(f"out0/{name}" in texts[0] for name in ("metrics.jsonl", "checkpoint"))
    assert "results are in the --out of worker" in texts[0] and not (folder / "out0/summary.json").exists()
    out = folder / f"out{shards}"
    assert summary_of(out)["finished"] and summary_of(out)["workers"] == 2 * shards
    assert load_file(out / "model.safetensors") and metrics_of(out)[-1]["step"] == 50
    for rank in range(shards + 1, 2 * shards):
        shutil.copytree(folder / f"out{rank}/checkpoint", out / "checkpoint", dirs_exist_ok=True)
    assert "resuming at step 50" in run(crowd, folder, f"{TRAIN} {flags} --shard 1 --steps 51 --out {out}")[0]


@pytest.mark.parametrize(("flags", "last_step"), [("", 3), ("--elastic", 7)])
def test_when_nobody_can_save_the_error_names_the_path_and_the_old_files_stay(
    crowd, folder, flags, last_step
):
    run(crowd, folder, f"{TRAIN} --out out --steps 2", workers=2)
    before = contents(folder / "out/checkpoint"), (folder / "out/model.safetensors").read_bytes()
    command = f"{TRAIN} {flags} --out out --steps 8"
    text, _ = run(crowd, folder, command, workers=2, file_limits=[FULL] * 2, status=1)
    assert "out/checkpoint" in text.splitlines()[-1] and metrics_of(folder / "out")[-1]["step"] == last_step
    assert (contents(folder / "out/checkpoint"), (folder / "out/model.safetensors").read_bytes()) == before


def test_another_run_or_a_users_files_are_never_overwritten(refused, tiny, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "run")
    for name in ("metrics.jsonl", "run.json"):
        (tmp_path / name[0]).mkdir()
        (tmp_path / name[0] / name).write_text("mine")
    without_checkpoint = shutil.copytree(out, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoint"))
    before = contents(tmp_path)
    assert "--width 32, not 64" in refused(*tiny, "--width", 64, "--out", out)
    assert "other data" in refused(*tiny, "--data", __file__, "--out", out)
    assert "would be overwritten" in refused(*tiny, "--out", tmp_path / "m")
    assert "would be overwritten" in refused(*tiny, "--out", without_checkpoint)
    assert "not written by" in refused(*tiny, "--out", tmp_path / "r")
    assert "is a file" in refused(*tiny, "--out", tmp_path / "r/run.json")
    assert "holds no run" in refused("sample", tmp_path / "m")
    assert "would then become data" in refused("train", "--data", tmp_path / "m", "--out", tmp_path / "m")
    assert contents(tmp_path) == before


def test_a_run_that_is_past_its_length_says_so(crowd, folder):
    run(crowd, folder, f"{TRAIN} --out out --steps 3")
    remove(folder / "out", RESULTS)
    [text] = run(crowd, folder, f"{TRAIN} --out out --steps 2")
    assert "has taken 3 steps, more than 2" in text and "3/2" not in text and "no record" not in text
    assert summary_of(folder / "out")["steps"] == 3
