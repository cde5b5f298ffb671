"""The printed commands meet their programs' parsers, and train what the plan says."""

import re
import shlex
from dataclasses import replace

import pytest

from tests.auto.plan.asking import by_name, ranked
from tests.docs.parsers import check
from tests.support import tiny
from tests.support.fleet import free_address
from tests.support.recipes import TEXT, run_recipe
from tests.train.commands import Command, summary_of
from thinwire.auto.plan.commands import commands
from thinwire.auto.plan.run import Layout
from thinwire.cli import main as cli

CPU = "--device cpu --link 1gbit"


def words_of(run, address="10.0.0.1", data=("books/",)):
    return [shlex.split(command.line) for command in commands(run, address, list(data))]


def parsed(words):
    return cli._build_parser().parse_args(words[words.index("thinwire") + 1 :])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("a model's folder"))


@pytest.mark.parametrize(
    ("flags", "programs"),
    [
        ("--params 1M --workers 1", {"train"}),
        ("--params 1M --workers 4 --per-host 4 --dtype fp16", {"train"}),
        ("--params 1M --machine gpus=2 --machine count=2,speed=1gflops --dtype bf16", {"train"}),
        ("--params 1B --workers 8 --per-host 4 --memory 18GB", {"train"}),
        ("--params 1B --workers 2 --memory 8GB --dtype bf16", {"train", "run_clm"}),
        ("--params 1B --workers 2 --lora 8 --dtype fp16", {"sft_llama2"}),
    ],
)
def test_every_methods_commands_parse(flags, programs, model):
    runs = ranked(f"{CPU} {flags}")
    assert {run.layout.program for run in runs} <= programs
    for run in runs:
        for words in words_of(run):
            check([model if word == "MODEL" else word for word in words])


def test_offloads_commands_parse():
    for run in ranked("--params 7B --workers 2 --memory 24GB --link 1gbit"):
        for words in words_of(run):
            assert parsed(words).offload
            check(words)


def test_each_machine_has_one_command_and_a_fixed_run_numbers_them():
    runs = by_name(f"{CPU} --params 1M --machine count=3 --machine count=2,gpus=2")
    assert [(c.first, c.last) for c in commands(runs["muon"], None, None)] == [(1, 1), (2, 3), (4, 5)]
    fixed = [" ".join(words) for words in words_of(runs["adamw"])]
    found = [
        re.search(r"--nnodes 5 --node-rank (\d) .* --nproc-per-node (\d)", line).groups() for line in fixed
    ]
    assert found == list(zip("01234", "11122", strict=True))
    many = list(commands(by_name(f"{CPU} --params 1M --workers 1000")["adamw"], None, None))
    assert [(c.first, c.last, "--node-rank RANK" in c.line) for c in many] == [(1, 1, False), (2, 1000, True)]


@pytest.mark.parametrize(("name", "batches_a_step"), [("muon", 1 + 3), ("streaming", 1 + 1)])
def test_a_step_at_their_own_pace_is_of_machines_like_the_first(name, batches_a_step):
    flags = f"{CPU} --params 1M --machine gpus=1 --machine gpus=3 --tokens 512 --total-tokens 512k"
    assert parsed(words_of(by_name(flags)[name])[0]).steps == 1000 / batches_a_step


@pytest.mark.parametrize(
    ("address", "listen", "announce", "join"),
    [
        ("192.168.1.5", "192.168.1.5:29501", None, "192.168.1.5:29501"),
        ("100.101.102.103", "100.101.102.103:29501", None, "100.101.102.103:29501"),
        ("[fd00::1]:4000", "[fd00::1]:4000", None, "[fd00::1]:4000"),
        ("home.example.org", "0.0.0.0:29501", "home.example.org:29501", "home.example.org:29501"),
    ],
)
def test_addresses(address, listen, announce, join):
    first, other = map(parsed, words_of(by_name(f"{CPU} --params 1M --workers 2")["streaming"], address))
    assert (first.listen, vars(first).get("announce"), other.join) == (listen, announce, join)


def test_the_users_text_stays_text(model):
    data = ["my books/*.txt", "$(touch x); 'a' \"b\" `c`", "--steps"]
    for words in words_of(ranked(f"{CPU} --model {shlex.quote(model)} --workers 2")[0], data=data):
        assert (parsed(words).model, parsed(words).data) == (model, [*data[:2], "./--steps"])


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs a plan's commands on loopback, each in a folder of its own. Returns the first's."""
    started = []

    def run(planned, *extra):
        (text := tmp_path / "a text.txt").write_text(TEXT)
        for number, words in enumerate(words_of(planned, free_address(), [str(text)])):
            (folder := tmp_path / str(number)).mkdir()
            monkeypatch.chdir(folder)
            arguments = [*words[words.index("thinwire") + 1 :], *extra]
            started.append(Command(tmp_path / f"{number}.log", arguments, {"THINWIRE_SECRET": "a" * 32}))
        for command in started:
            assert command.process.wait(300) == 0, command.output
        return tmp_path / "0"

    yield run
    for command in started:
        command.process.terminate()
        command.process.wait()


@pytest.mark.slow
def test_two_unequal_machines_train_on_the_planned_tokens(launch):
    machines = "--machine speed=1000tokens/s --machine speed=500tokens/s"
    planned = by_name(f"{CPU} --params 20k {machines} --context 16 --tokens 64 --total-tokens 1280")
    summary = summary_of(launch(planned["streaming"]) / "runs/train")
    assert (summary["finished"], summary["optimizer"], summary["tokens"]) == (True, "streaming", 1280)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "recipe"), [("--lora 2", "sft_llama2"), ("--dtype bf16", "run_clm")])
def test_a_recipe_trains_the_planned_parameters(flags, recipe, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = tiny.save_jsonl(
        [{"text": line * 3} for line in TEXT.split("\n")[:40] if line], tmp_path / "rows.jsonl"
    )
    sizes = "--workers 1 --context 16 --tokens 32 --total-tokens 64"
    planned = by_name(f"{CPU} --model {shlex.quote(model)} {sizes} {flags}")["streaming"]
    (words,) = words_of(replace(planned, layout=Layout(recipe, recomputes=True)), data=[rows])
    trainer, _ = run_recipe(recipe, shlex.join(words[words.index(f"thinwire.recipes.{recipe}") + 1 :]))
    trained = sum(param.numel() for param in trainer.model.parameters() if param.requires_grad)
    assert (trainer.state.global_step, trained) == (2, planned.question.model.trained.parameters)
