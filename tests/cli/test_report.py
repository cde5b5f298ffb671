"""`thinwire report`, read back with an HTML parser."""

import json
import os
import re
import shutil
from html.parser import HTMLParser

import pytest

from tests.support import RELEASED
from thinwire._utils.console import quantity
from thinwire.cli import main as cli
from thinwire.errors import ThinwireWarning
from thinwire.train.run_record import RunRecord

NASTY = "<script>alert(\"x\")<\\script> & 'more'"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def lines(self):
        corners = (found["points"].split()[1:] for tag, found in self.elements if tag == "polyline")
        return [[tuple(map(float, corner.split(","))) for corner in line] for line in corners]

    def totals(self):
        """The cells of the first table, by run and without its name."""
        rows = re.findall("<tr>(.*?)</tr>", self.source.partition("</table>")[0])
        return [re.findall("<td>(.*?)</td>", row)[1:] for row in rows[1:]]

    def ticks(self, title):
        """Those of the chart with that title: the centred labels before it."""
        labels = re.findall(r'text-anchor="middle">(.*?)<', self.source.partition(f'against {title}"')[2])
        return labels[: labels.index(title)]


def row(step, **more):
    return {"step": step, "seconds": step**2, "bytes_sent": 1000 * step, "loss": 5 - step / 10, **more}


def run(folder, rows, encoding="utf-8", ending="\n"):
    folder.mkdir()
    text = "".join((one if isinstance(one, str) else json.dumps(one)) + ending for one in rows)
    (folder / "metrics.jsonl").write_bytes(text.encode(encoding))
    return folder


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "route_notices", lambda show: None)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli.main(["report", *map(str, arguments)]) or Page(tmp_path / "report.html")


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_loss_against_steps_time_and_bytes(report, tmp_path, encoding, ending):
    page = report(run(tmp_path / "a", [row(1), row(2), "", row(3, val_loss=4.75)], encoding, ending))
    by_step, by_time, by_bytes = page.lines()
    for line, middle in ((by_step, 1 / 2), (by_time, 3 / 8), (by_bytes, 1 / 2)):
        (x0, y0), (x1, y1), (x2, y2) = line
        assert (x1 - x0) / (x2 - x0) == pytest.approx(middle, abs=0.01) and y0 < y1 < y2  # y runs down
    assert "\n4.75\n" in page.text and "\n3 kB\n" in page.text
    assert not any({"src", "href"} & found.keys() for _, found in page.elements)
    assert not {"script", "link", "img"} & {tag for tag, _ in page.elements}


def test_changes_of_members_are_marked_and_text_stays_text(report, tmp_path):
    event = {"kind": "lost", "reason": NASTY, "member": {"number": 2, "address": "10.0.0.3:7"}}
    rows = [row(1, members=3), row(2, members=2, events=[event]), row(3, members=2), row(4, members=1)]
    page = report(run(tmp_path / NASTY, rows), run(tmp_path / "calm", [row(1), row(2)]))
    assert f"step 2: worker 2 at 10.0.0.3:7 was lost: {NASTY}" in page.text and f"/{NASTY}" in page.text
    assert "step 4: from 2 members to 1" in page.text and "script" not in {tag for tag, _ in page.elements}
    marks = [found["d"] for _, found in page.elements if found.get("class") == "change"]
    assert len(marks) == 6 and marks[0].startswith(f"M{page.lines()[0][1][0]} ")


def test_long_runs_are_averaged_and_distant_ones_get_a_log_scale(report, tmp_path):
    page = report(run(tmp_path / "long", map(row, range(1, 4001))), run(tmp_path / "short", [row(1)]))
    assert len(page.lines()[0]) == 400 and "steps, on a log scale" in page.text and "\n4,000\n" in page.text


def test_one_step_of_a_lone_worker_and_a_line_that_is_being_written(report, tmp_path):
    rows = [row(1, bytes_sent=0), "", "", '{"step": 2, "sec']
    with pytest.warns(ThinwireWarning, match="left out 1 of its lines: line 4 is not"):
        page = report(run(tmp_path / "a", rows))
    assert [len(line) for line in page.lines()] == [1, 1, 1]
    assert [found["class"] for tag, found in page.elements if tag == "polyline"] == ["lone"] * 3
    assert page.ticks("steps") == ["0", "1"] and page.ticks("bytes that a replica sent") == ["0 B", "1 B"]


def test_a_run_that_diverged_says_so_and_does_not_flatten_the_others(report, tmp_path):
    rows = [row(1, val_loss=4.75), row(2, loss=9000), row(3, loss=None), row(4, loss=None, val_loss=None)]
    with pytest.warns(ThinwireWarning, match="wild: the loss is not finite in 2 of its steps"):
        page = report(run(tmp_path / "calm", [row(1), row(2, loss=2)]), run(tmp_path / "wild", rows))
    (_, before), (_, after) = page.lines()[0]
    assert after - before > 20 and "first in step 3." in page.text
    assert "\nnot finite\n" in page.text and "\n4.75\n" not in page.text


@pytest.mark.parametrize(
    ("rows", "gap"), [([], "it has taken no step yet"), ([row(1, loss=float("nan"))], "not finite in 1 of")]
)
def test_a_run_without_a_line_is_listed_beside_the_others(report, tmp_path, capsys, rows, gap):
    blank = run(tmp_path / "blank", rows)
    with pytest.warns(ThinwireWarning, match=f"blank: .*{gap}"):
        page = report(blank, run(tmp_path / "a", [row(1), row(2)]))
    assert len(page.lines()) == 3 and gap in page.text
    assert report(blank) == 2 and gap in capsys.readouterr().err


def test_a_run_of_weeks_has_short_ticks_and_only_measured_validations(report, tmp_path):
    rows = [row(n * 10_000, seconds=n * 1728, loss=3, val_loss=n % 2 + 1) for n in range(1, 1001)]
    page = report(run(tmp_path / "a", rows))
    assert page.ticks("time in days") == ["0", "5", "10", "15", "20"] and "\n20 days\n" in page.text
    assert page.ticks("steps") == ["0", "2M", "4M", "6M", "8M", "10M"]
    heights = [found["cy"] for tag, found in page.elements if tag == "circle"]
    assert len(set(heights)) == 2 and len(heights) <= 3 * 400
    assert "step 10,000,000: validation loss 1\n" in page.text


def test_a_witness_is_no_change_and_hides_none(report, tmp_path):
    witness = {"kind": "joined", "member": {"number": -1}}
    joins = [{"kind": "joined", "member": {"number": number, "address": "h:1"}} for number in (3, 4)]
    rows = [row(1, members=3, events=[witness]), row(2, members=2, events=[witness])]
    page = report(run(tmp_path / "a", [*rows, row(3, members=4, events=joins)]))
    assert "step 1:" not in page.text and "step 2: from 3 members to 2" in page.text
    assert "step 3: worker 3 at h:1 joined\nstep 3: worker 4 at h:1 joined" in page.text
    assert sum(found.get("class") == "change" for _, found in page.elements) == 3 * 2


def test_folders_of_one_name_stay_apart(report, tmp_path):
    for parent, steps in (("x", 2), ("y", 3)):
        (tmp_path / parent).mkdir()
        run(tmp_path / parent / "train", map(row, range(1, steps + 1)))
    page = report("x/train", "y/train")
    assert [len(line) for line in page.lines()[:2]] == [2, 3]
    assert "\nx/train\n" in page.text and "\ny/train\n" in page.text


def test_it_writes_through_a_link_and_into_an_empty_file(report, tmp_path):
    (target := tmp_path / "served").touch()
    (link := tmp_path / "report.html").symlink_to(target)
    assert report(run(tmp_path / "a", [row(1)])).lines() == Page(target).lines() != []
    assert link.is_symlink()


def test_refusals_lose_nothing(report, tmp_path, capsys):
    folder = run(tmp_path / "a", [row(1)])
    before = (folder / "metrics.jsonl").read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    (run(tmp_path / "torn", []) / "results.json").write_text('{"held_out": [{"step": 0}]}')
    for arguments, message in [
        ([tmp_path / "torn"], "has a damaged"),
        ([tmp_path], "has no metrics.jsonl"),
        ([folder / "metrics.jsonl"], "is not a folder"),
        ([run(tmp_path / "array", [[row(1)]])], "line 1 is not a JSON object"),
        ([run(tmp_path / "huge", ["x" * 2**21])], "a line of over"),
        ([folder] * 11, "at most 10 runs"),
        ([folder, "--out", folder], "is a folder"),
        ([folder, "--out", folder / "metrics.jsonl"], "would be overwritten"),
        ([folder, "--out", "new/"], "such as new/report.html"),
        ([folder, "--out", pipe], "would be overwritten"),
        ([folder, "--out", run(tmp_path / "begun", []) / "metrics.jsonl"], "would be overwritten"),
    ]:
        assert report(*arguments) == 2 and message in capsys.readouterr().err
    assert (folder / "metrics.jsonl").read_bytes() == before and pipe.is_fifo()
    assert report(folder).lines() == report(folder).lines() != []  # its own file it replaces


def test_the_folders_of_the_last_release_open_together(report):
    stopped = RELEASED / "stopped-runs"
    page = report(*(stopped / name for name in ("clm-vote", "clm-adamw", "neox", "train-vote")))
    vote, adamw, neox, train = page.totals()
    log = json.loads((stopped / "clm-vote/checkpoint-3/trainer_state.json").read_text())["log_history"]
    assert vote[:4] == ["vote", "no", "3", "not counted"] and vote[4] == quantity(log[-1]["bytes_sent"], "B")
    assert adamw[:5] == ["adamw_torch_fused", "no", "3", "not counted", "not counted"]
    held_out = json.loads((stopped / "neox/results.json").read_text())["held_out"]
    assert neox[1:3] == ["no", "5"] and neox[5] == f"{held_out[0]['loss']:.4g}"
    assert train[:2] == ["vote", "no"]
    steps = int(train[2])
    # Against steps, then time, then bytes.
    assert [len(line) for line in page.lines()] == [3, 3, steps, steps, 3, steps] and "nan" not in page.source


def test_a_recipes_earlier_losses_and_final_evaluation_come_from_its_trainers_state(report, tmp_path):
    folder = shutil.copytree(RELEASED / "stopped-runs/clm-adamw", tmp_path / "a")
    shutil.copy(folder / "checkpoint-3/trainer_state.json", folder)
    (folder / "eval_results.json").write_text('{"eval_loss": 4.25}')
    page = report(folder)
    assert page.totals()[0][1:] == ["yes", "3", "not counted", "not counted", "", "4.25"]
    assert page.source.count("<svg") == 1
    (folder / "metrics.jsonl").write_text('{"step": 4, "seconds": 1, "loss": 4}\n{"step": 5, "seconds": 2}\n')
    page = report(folder)
    assert [len(line) for line in page.lines()] == [4, 1] and page.totals()[0][1:4] == ["no", "5", "2 s"]


def test_the_loss_before_the_first_step_is_drawn_and_listed(report, tmp_path):
    folder = run(tmp_path / "a", [row(1), row(2, val_loss=4.5)])
    record = RunRecord("thinwire train", {"optimizer": "muon"}, {}, initial_loss=5.5)
    (folder / "run.json").write_text(json.dumps(record.to_json()))
    (folder / "summary.json").write_text('{"finished": true}')
    page = report(folder)
    assert page.totals() == [["muon", "yes", "2", "4 s", "2 kB", "5.5", "4.5"]]
    assert page.text.count("step 0: validation loss 5.5") == 3


@pytest.mark.parametrize(
    ("program", "options", "optimizer"),
    [
        ("finetune_neox", {}, "adamw"),
        ("auto_train", {}, "adamw"),
        ("auto_train", {"use_local_sgd": True}, "local"),
    ],
)
def test_a_program_without_a_flag_for_its_optimizer_shows_it(report, tmp_path, program, options, optimizer):
    folder = run(tmp_path / "a", [row(1), row(2)])
    (folder / "run.json").write_text(json.dumps(RunRecord(program, options, {}).to_json()))
    assert report(folder).totals()[0][0] == optimizer
