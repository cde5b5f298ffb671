"""DeepSpeed and ColossalAI, which lie outside the environment: see requirements-isolated.txt.

Only worker processes may import them, since they change how other libraries behave.
"""

import os
import sys

import pytest

from tests.support import ROOT

FOLDER = ROOT / ".venv-isolated"


def needs(package):
    """The marks of a file whose workers import it."""
    reason = f"{package} is not in {FOLDER.name}, where `make install-isolated` installs it"
    return [pytest.mark.slow, pytest.mark.skipif(not (FOLDER / package).exists(), reason=reason)]


def import_deepspeed():
    sys.path.append(str(FOLDER))
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Or it would compile an all-reduce through shared memory, in place of Gloo's.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
