"""Follows the first tutorial with its own files and commands, and a tiny model under the real one's name."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.docs.blocks import under
from tests.docs.parsers import split_variables
from tests.support import tiny
from tests.support.fleet import free_address, wait_until
from tests.support.hosts import PORT, Network, Place, require_hosts
from tests.support.interpreters import forked

PAGE = "tutorials/chat-model.md"
HOME, OPEN_HOME, SERVER = Place("router"), Place("router", PORT), Place("firewall", PORT)
_PATIENCE = 800


def text(heading, language):
    (block,) = under(PAGE, heading, language)
    return block.text


def commands(heading, changes=None):
    return [words for block in under(PAGE, heading, "sh") for words in block.commands(changes)]


class Reader:
    """Has a folder for each machine, and a terminal for each command.

    Args:
        thinwire: the words that start the command.
    """

    def __init__(self, root, thinwire=(sys.executable, "-m", "thinwire"), environment=os.environ):
        self._root, self._thinwire = root, list(thinwire)
        self._environment = {**environment, "OMP_NUM_THREADS": "1"}
        self._environment.pop("THINWIRE_SECRET", None)
        self._options = json.loads(text("Choose the options", "json"))
        self._processes, self._stack = {}, contextlib.ExitStack()
        for machine in range(3):
            (root / str(machine)).mkdir()
        for folder in (root / "0", root / "1"):
            (folder / "chats.jsonl").write_text(text("Write the data", "json"))
            (folder / "options.json").write_text(text("Choose the options", "json"))
            tiny.save_chat_model(folder / self._options["model_name"])  # a folder is found before the hub

    def follow(self, route):
        try:
            route(self)
        except pytest.skip.Exception:  # network namespaces need root
            self.on_one_computer()

    def through_a_forwarded_port(self):
        with self._on(OPEN_HOME, HOME) as network:
            changes = {"home.example.org": network.public[0]}
            self._start(0, *commands("Start the first machine", changes), network)
            secret = self._secret_of(0)
            (line,) = commands("Join from the second machine", {**changes, "...": secret})
            shown = text("Start the first machine", "text").replace("home.example.org", network.public[0])
            assert shlex.join(line) in shown.replace("...", secret)
            self._start(1, line, network)
            self._finish()
        assert shown.replace("...", secret) in self._log(0)

    def through_a_hub(self):
        with self._on(HOME, HOME, SERVER) as network:
            hub, line = commands("If neither router can open a port", {"hub.example.org": network.public[2]})
            self._start(2, hub, network)
            for machine in range(2):
                self._start(machine, [word.replace("...", self._secret_of(2)) for word in line], network)
            self._finish()

    def on_one_computer(self):
        with self._stack:
            for machine, line in enumerate(commands("On one computer", {"127.0.0.1:29501": free_address()})):
                self._start(machine, line)
            self._finish()

    @contextlib.contextmanager
    def _on(self, *places):
        require_hosts(*places)
        with Network(places) as network, self._stack:
            yield network

    def _start(self, machine, line, network=None):
        variables, (_, *words) = split_variables(line)
        folder = self._root / str(machine)
        host = ["ip", "netns", "exec", network.hosts[machine]] if network else []
        variables |= {"XDG_STATE_HOME": str(folder / "state"), "CUDA_VISIBLE_DEVICES": ""}
        environment = {**self._environment, **variables}
        with (folder / "log").open("w") as log:
            command = [*host, *self._thinwire, *words]
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        self._processes[machine] = self._stack.enter_context(process)
        self._stack.callback(process.kill)  # a launcher's workers end with it

    def _log(self, machine):
        return (self._root / str(machine) / "log").read_text()

    def _secret_of(self, machine):
        def printed():
            assert self._processes[machine].poll() is None, self._log(machine)
            return re.search(r"THINWIRE_SECRET=(\w+) ", self._log(machine))

        wait_until(printed, _PATIENCE)
        return printed()[1]

    def _finish(self):
        def statuses():
            return [process.poll() for process in self._processes.values()]

        with contextlib.suppress(AssertionError):  # the next one shows the logs
            wait_until(lambda: any(statuses()) or None not in statuses(), _PATIENCE)
        assert set(statuses()) == {0}, "\n-----\n".join(map(self._log, self._processes))
        self._check_results()
        self._chat()

    def _check_results(self):
        runs = [self._root / machine / self._options["output_dir"] for machine in "01"]
        for run in runs:
            summary = json.loads((run / "summary.json").read_text())
            assert (summary["steps"], summary["workers"]) == (self._options["max_steps"], 2)
            assert summary["finished"] and summary["val_loss"] < summary["initial_val_loss"]
        first, second = (load_file(run / "final_merged_checkpoint/model.safetensors") for run in runs)
        base = load_file(self._root / "0" / self._options["model_name"] / "model.safetensors")
        assert all(torch.equal(first[name], second[name]) for name in base)
        assert not all(torch.equal(first[name], base[name]) for name in base)
        logs = self._log(0) + self._log(1)
        assert all(
            name in logs for name in re.findall(r"eval_\w+", text("Join from the second machine", "text"))
        )

    @forked()
    def _chat(self):
        [(_, *words)] = commands("Talk to the result")
        questions = re.findall(r"^> (.*)", text("Talk to the result", "text"), re.M)
        done = subprocess.run(
            [*self._thinwire, *words, "--length", "8"],  # a tiny model never stops
            input="\n".join(questions),
            cwd=self._root / "1",
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=_PATIENCE,
        )
        assert done.returncode == 0 and len(done.stdout.splitlines()) >= len(questions) > 0, done.stderr
