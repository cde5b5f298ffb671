"""`thinwire train` in forked workers, as under torchrun."""

import contextlib
import io
import os
import resource
import sys
import warnings

from thinwire.cli.main import main
from thinwire.errors import ThinwireWarning

TEXT = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(400))


def train(folder, words, file_limits=()):
    """Returns the exit status and what was printed. `{rank}` in a word is this worker's.

    A limit on the size of files, by rank, stands in for a full disk.
    """
    rank = int(os.environ.get("RANK", 0))
    os.chdir(folder)
    os.environ["LOCAL_RANK"] = "0"  # each is a machine
    warnings.simplefilter("default", ThinwireWarning)
    if rank < len(file_limits):
        sys.dont_write_bytecode = True  # Python would cache a truncated file
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limits[rank],) * 2)
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        status = main(["train", "--device", "cpu", "--data", "text.txt", *words.format(rank=rank).split()])
    return status, text.getvalue()


def run(crowd, folder, words, *, workers=1, status=0, file_limits=()):
    """Returns what each worker printed."""
    crowd.found(workers, train, folder, words, file_limits)
    statuses, texts = zip(*crowd.results(), strict=True)
    assert set(statuses) == {status}, texts
    return texts
