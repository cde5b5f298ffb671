"""metrics.jsonl under a change of leader, a resume and a full disk."""

import json

import pytest

from thinwire.errors import ThinwireWarning
from thinwire.train.folder import Program, RunFolder
from thinwire.train.metrics import MetricsLog
from thinwire.train.run_record import RunRecord


def log_in(path):
    return MetricsLog(RunFolder(str(path), Program("test", (), ())), lambda: RunRecord("test", {}, {}))


def rows_in(path):
    return [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]


def test_rows_that_the_disk_refused_are_written_later(tmp_path, monkeypatch):
    monkeypatch.setattr("thinwire.train.metrics._SECONDS_BETWEEN_TRIES", 0)
    log = log_in(tmp_path / "out")
    with pytest.warns(ThinwireWarning, match="out/run.json could not be written") as notices:
        for step in range(1, 41):
            if step == 30:
                (tmp_path / "out").mkdir()
            log.recent.append({"step": step})
            log.try_writing_up_to(step, term=0)
    log.close()
    assert len(notices) == 1 and [row["step"] for row in rows_in(tmp_path / "out")] == list(range(1, 41))


def test_a_new_leader_fills_the_gap_and_the_old_one_writes_into_nothing(tmp_path):
    old, new = log_in(tmp_path), log_in(tmp_path)
    old.recent.append({"step": 1, "seconds": 9.0, "loss": float("nan")})
    old.write_up_to(1, term=0)
    new.recent.extend({"step": step, "seconds": 5.0 * (step - 1)} for step in (1, 2, 3))
    new.write_up_to(3, term=1)
    old.recent.append({"step": 2, "seconds": 99.0})
    old.write_up_to(2, term=0)
    old.close()
    new.close()
    assert rows_in(tmp_path) == [
        {"step": 1, "seconds": 9.0, "loss": None},
        {"step": 2, "seconds": 9.0},
        {"step": 3, "seconds": 10.0},
    ]


def test_a_resume_drops_the_rows_past_its_checkpoint_and_a_torn_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3, "lo')
    log = log_in(tmp_path)
    log.write_up_to(1, term=0)
    log.close()
    assert rows_in(tmp_path) == [{"step": 1}]
