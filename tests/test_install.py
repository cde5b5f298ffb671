"""Each way to install the last commit gives commands that run outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from tests.docs.tutorials.chat_model import Reader
from tests.support import ROOT
from thinwire.kernels import available_kernels

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def sources(clone):
    run(sys.executable, "-m", "build", cwd=clone)  # the wheel is built from the sdist
    [wheel], [sdist] = clone.glob("dist/*-cp311-abi3-*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


def install(source, folder, **variables):
    """Into a new virtual environment, `env`. Returns the variables to run it with."""
    run(sys.executable, "-m", "venv", folder / "env")
    [packages] = folder.glob("env/lib/*/site-packages")
    environment = {**os.environ, **variables}
    environment.pop("PYTHONPATH", None)
    run("env/bin/pip", "install", "--no-deps", "--no-cache-dir", source, cwd=folder, env=environment)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # spares a download of torch
    assert (packages / "thinwire").is_dir()
    return environment


def follow_the_tutorial(url, route, folder):
    environment = install(f"thinwire[hf] @ {url}", folder)
    Reader(folder, [folder / "env/bin/thinwire"], environment).follow(route)


def test_a_wheel_runs_the_first_tutorial(sources, tmp_path):
    follow_the_tutorial(sources["wheel"].as_uri(), Reader.through_a_hub, tmp_path)


def test_a_git_url_runs_the_first_tutorial(clone, tmp_path):
    # After a package's name, older releases of pip refuse a URL without a host.
    follow_the_tutorial(f"git+file://localhost{clone}", Reader.on_one_computer, tmp_path)


@pytest.mark.parametrize(
    ("source", "compiler"), [("wheel", "missing"), ("sdist", None), ("git", None), ("sdist", "missing")]
)
def test_an_installed_copy_trains(sources, source, compiler, tmp_path):
    environment = install(sources[source], tmp_path, **({"CC": compiler} if compiler else {}))
    options = {"cwd": tmp_path, "env": environment}
    done = run("env/bin/thinwire", "train", "--workers", "2", "--steps", "3", "--out", "run", **options)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["finished"] and summary["replicas_identical"]
    if source == "sdist" and compiler:
        assert summary["kernel"] == "reference" and done.stderr.count("without its C kernels") == 1
    else:
        assert summary["kernel"] == available_kernels()[0] != "reference" and done.stderr == ""
