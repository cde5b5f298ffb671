"""`thinwire plan`: its flags, and what it prints."""

import contextlib
import io
import re

import pytest

from tests.support.pool import on_ranks
from thinwire.cli import main as cli

AT_HOME = "--params 1B --workers 4 --memory 24GB --link 50mbit"


@pytest.fixture(autouse=True)
def _leave_warnings_alone(monkeypatch):
    monkeypatch.setattr(cli, "route_notices", lambda show: None)


def answer(flags, capsys):
    """With its paragraphs unwrapped."""
    assert cli.main(["plan", *flags.split()]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_a_billion_parameters_on_four_cards_at_home(capsys):
    output = answer(f"{AT_HOME} --address 10.0.0.1", capsys)
    assert "100 TFLOP/s is assumed" in output and "Budget: 0.1" in output
    assert "Predictions, not measurements, for 1,000,000,000 tokens" in output
    assert re.search(r"muon [\d.]+ GB 188 MB", output) and "shard" not in output
    assert output.count("Recommended:") == 1 and "Recommended: streaming. It computes 9" in output
    assert "measured on a model of 1M parameters" in output
    assert "On machine 1: thinwire train --elastic --listen 10.0.0.1:29501 --min-workers 4" in output
    assert "On machines 2 to 4: THINWIRE_SECRET=... thinwire train --join 10.0.0.1:29501" in output
    assert "Replace DATA by" in output


def test_the_flags_of_the_first_release(capsys):
    flags = "--params 7e9 --workers 64 --per-host 8 --link 1gbit --latency 30ms --step-time 2s --memory 80GB"
    output = answer(f"{flags} --activations 10GB --local-link 64gbit --sync-interval 20", capsys)
    assert "1 to 8 8 72 GB" in output and "1 Gbit/s, 30 ms a hop" in output
    assert "Recommended: streaming" in output and "--shard 8" in output


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--params 70B --workers 4 --memory 8GB --link 50mbit", "Nothing is predicted to fit.* Try --lora"),
        ("--params 7B --workers 4 --memory 24GB --link 50mbit", "of host memory.*fits only with --offload"),
        # Streaming keeps 17 bytes a parameter on the host, and a vote none.
        (f"{AT_HOME} --host-memory 16GB", r"Recommended: the Muon vote"),
        (f"{AT_HOME} --host-memory 16GB", r"streaming [\d.]+ GB \(too much on the host\)"),
        (f"{AT_HOME} --host-memory 32GB", "Recommended: streaming"),
        (AT_HOME, "in one room.*pass --host-memory"),
        (
            "--params 7B --machine count=4,memory=24GB,host-memory=32GB --link 50mbit",
            "Nothing is predicted to fit.* on a host that has 28.8 GB",
        ),
        ("--params 1B --workers 4 --link 1mbit", "token cost is extrapolated.* only about 10 times"),
        ("--params 1B --workers 16 --link 50mbit", "Token costs are from 4 workers"),
        ("--params 1B --workers 1", "Recommended: streaming, which on one replica is plain Muon"),
        ("--params 1e5 --workers 2 --per-host 2 --latency 3ms", "3 ms a hop"),
        ("--params 7B --workers 16 --memory 24GB --link 400gbit", "shards across machines.* not encrypted"),
        ("--params 7B --lora 8 --workers 2 --link 1gbit", "MODEL by the model's name.* short fine-tunes"),
    ],
)
def test_what_it_tells_of_a_case(flags, told, capsys):
    assert re.search(told, answer(flags, capsys))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 8", "--params"),
        ("--params 1e9 --workers 8", "needs --link"),
        ("--params 1e9 --workers 8 --link 100", "such as 1gbit"),
        ("--params 1e9 --workers 8 --link 1gbit --latency 30", "such as 30ms"),
        ("--params 1e999 --workers 8", "not an amount"),
        ("--params 1e9 --workers 1e9 --link 1gbit", "at most 1,048,576"),
        ("--params 1e9 --workers 2.5 --link 1gbit", "whole number"),
        ("--params 1e9 --workers 8 --link 1gbit --per-host 3", "does not divide"),
        ("--params 1e9 --workers 8 --link 1gbit --local-link 9gbit", "needs --per-host"),
        ("--params 1e9 --model gpt2", "not allowed with"),
        ("--params 1e9 --workers 2 --machine gpus=1", "not allowed with"),
        ("--params 1e9 --machine link=1gbit --machine gpus=2", "link= in each --machine"),
        ("--params 1e9 --machine ram=24GB", "count, gpus, memory, speed, link"),
        ("--params 1e9 --machine gpus=1,gpus=2", "each of these once"),
        ("--params 1e9 --machine count=1M,gpus=8,link=1gbit", "at most 1,048,576 workers"),
        ("--params 1e9 --machine speed=80", "such as 80TFLOP/s"),
        ("--params 1e9 --workers 1 --context 1024 --tokens 512", "at least one sequence"),
        ("--params 1e9 --workers 1 --data a\x1bb", "cannot be printed"),
        ("--params 1e9 --workers 1 --address 0.0.0.0", "that others can call"),
        ("--params 1e9 --workers 1 --device cpu --host-memory 8GB", "share as --memory"),
        ("--params 1e9 --workers 1 --address a:b", "not HOST:PORT"),
    ],
)
def test_bad_flags(flags, message, capsys):
    assert cli.main(["plan", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def planning(rank):
    with contextlib.redirect_stdout(output := io.StringIO()):
        cli.plan.plan(cli._build_parser().parse_args(["plan", "--params", "1e6"]))
    return output.getvalue()


def test_the_machines_that_it_runs_on():
    first, second = on_ranks(2, planning)
    assert "These machines were measured." in first and second == ""
    assert re.search(r"[\d.]+ [MG]bit/s", first) and re.search(r"adamw +[\d.]+ MB +4 MB", first)
