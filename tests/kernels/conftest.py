import functools

import pytest
import torch

from tests.kernels import foreign
from thinwire.kernels import available_kernels, reference
from thinwire.kernels.native import NativeBackend

EMULATED = {"neon": foreign.build_neon, "avx512": foreign.build_avx512}
COMPILED = list(dict.fromkeys([*available_kernels()[:-1], *EMULATED]))

# Bochs 2.7 rounds fp16 ties away from zero, not to even. The avx2 variant shows the same errors
# there and none on a real CPU. These cases contain such ties.
FP16_TIES = {
    "test_apply[avx512-1]",
    "test_apply[avx512-2]",
    "test_every_16_bit_weight_rounds_as_in_torch[avx512-0.5-dtype1]",
    "test_every_16_bit_weight_rounds_as_in_torch[avx512-1.00390625-dtype1]",
    "test_every_16_bit_weight_rounds_as_in_torch[avx512-1.00048828125-dtype1]",
}


def pytest_addoption(parser):
    parser.addoption("--bochs", action="store_true", help="also test AVX-512 in Bochs (about a minute)")


def pytest_configure(config):
    config.addinivalue_line("markers", "bochs: boots an emulated PC, and runs only with --bochs")


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("backend", params.get("compiled")) == "avx512" and "avx512" not in available_kernels():
            item.add_marker("bochs")
            if item.name in FP16_TIES:
                item.add_marker(pytest.mark.xfail(reason="Bochs misrounds fp16 ties", raises=AssertionError))
    # The option exists only if the command line names this folder or a path in it.
    if not config.getoption("--bochs", default=False):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("bochs")])
        items[:] = [item for item in items if not item.get_closest_marker("bochs")]


@pytest.fixture(autouse=True)
def _two_threads(_isolate):
    """The C kernels split their work among torch's threads, of which other tests have one."""
    torch.set_num_threads(2)


@pytest.fixture(scope="session")
def load_backend(tmp_path_factory):
    @functools.cache
    def load(name):
        if name == "reference":
            return reference
        if name in available_kernels():
            from thinwire.kernels import _native

            return NativeBackend(_native, name)
        return NativeBackend(EMULATED[name](tmp_path_factory.mktemp(name)), name)

    return load


@pytest.fixture(scope="session", params=COMPILED)
def compiled(request, load_backend):
    """Each variant of the C kernels, emulated where this CPU cannot run it."""
    return load_backend(request.param)


@pytest.fixture(scope="session", params=[*COMPILED, "reference"])
def backend(request, load_backend):
    return load_backend(request.param)
