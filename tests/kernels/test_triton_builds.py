"""What needs Triton but no GPU: the machine code for an A100 and an H100, and the ways to fall back."""

import re
import subprocess
import sys

import pytest
import torch

from tests.kernels.interpreter import reraise
from tests.kernels.slots import assert_same_bits, make_slots, random_words
from tests.kernels.steps import BF16, FP16, FP32, REFERENCE, VOTER, in_8_bits, whole_step
from thinwire.errors import ThinwireWarning
from thinwire.kernels import Kernels, TallyRule, dispatch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.triton
CPU = torch.device("cpu")


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """Records what the backend asks of Triton, and runs nothing."""
    recorded = []

    def record(kernel, *arguments, grid, warmup, **options):
        recorded.append((kernel, arguments, options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", record)
    return recorded


@pytest.fixture
def backend():
    from thinwire.kernels.triton import TritonBackend

    return TritonBackend(CPU, on_failure=reraise)


def specialise(kernel, arguments, options, capability=90):
    """What Triton's own binder makes of a launch: the key under which it would cache the build."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    compiler = make_backend(GPUTarget("cuda", capability, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    return compiler, bind(*arguments, **options)


def build(kernel, arguments, options, capability):
    compiler, bound = specialise(kernel, arguments, options, capability)
    _, *source = kernel._pack_args(compiler, options, *bound)
    return triton.compile(triton.compiler.ASTSource(kernel, *source), target=compiler.target, options=options)


def launch(backend, operation, kind):
    slots, words = make_slots([64], [kind[:3]], max_grad_norm=0.01 if operation == "stochastic" else None)
    slots = in_8_bits(slots) if kind[3:] else slots
    if operation in ("local_step", "gradients_finite"):
        getattr(backend, operation)(slots)
    elif operation == "local_step_if":
        backend.local_step_if(slots, torch.tensor(True))
    elif operation == "apply":
        backend.apply(slots, random_words(words, 3), 4)
    elif operation in ("propose", "stochastic"):
        backend.propose(slots, random_words(words), 0, VOTER)
    else:
        backend.tally(random_words(4, words), 0, 0, operation)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("operation", "kind"),
    [
        ("local_step", (FP32, FP32, False)),
        ("local_step", (BF16, BF16, True)),
        ("local_step", (BF16, BF16, True, "8-bit")),
        ("local_step_if", (FP32, FP32, False)),
        ("apply", (FP16, None, True)),
        ("propose", (FP32, FP32, False, "8-bit")),
        ("gradients_finite", (BF16, BF16, True)),
        ("propose", (FP32, FP32, False)),
        ("stochastic", (FP16, FP16, True)),
        *[(rule, (FP32, FP32, False)) for rule in TallyRule],
    ],
    ids=str,
)
def test_machine_code(launches, backend, tmp_path, operation, kind, capability):
    launch(backend, operation, kind)
    (only,) = launches
    built = build(*only, capability)
    ptx = built.asm["ptx"]
    if kind[3:]:  # The code allows a rough square root, and its one division meets no subnormals.
        ptx = re.sub(r"(sqrt\.approx|div\.rn|cvt\.rmi)(\.ftz)?", "", ptx)
    # These would round otherwise than the CPU. Without .rn, ptxas may fuse a multiply and an add itself.
    assert not re.findall(r"\b(?:fma|mad|div|rcp)\.[\w.]*f32|\.ftz|\.approx|\b(?:mul|add|sub)\.f32", ptx)
    if not isinstance(operation, TallyRule):
        assert re.search(r"ld\.global[\w.:]*\.v4\.b32", ptx)
    if operation in ("local_step", "local_step_if", "apply"):
        assert re.search(r"st\.global[\w.:]*\.v4\.b32", ptx) and "mul.rn.f32" in ptx
    assert_no_spills(built, tmp_path)


def assert_no_spills(built, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(built.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "STACK:0 " in usage and "LOCAL:0 " in usage, usage


@pytest.mark.parametrize(("bits", "capability"), [(1, 80), (1, 90), (2, 80), (4, 90), (8, 80)])
def test_machine_code_of_the_levels(launches, backend, tmp_path, bits, capability):
    values, data = torch.zeros(3, 256), torch.zeros(3, 2 + 32 * bits, dtype=torch.uint8)
    backend.encode_levels(values, bits, data)
    backend.decode_levels(data, bits, 0.5, values, values)
    assert len(launches) == 2
    for one in launches:
        built = build(*one, capability)
        ptx = re.sub(r"div\.rn(\.ftz)?", "", built.asm["ptx"])  # it divides only whole numbers
        assert not re.findall(r"\b(?:fma|mad|div|rcp)\.[\w.]*f32|\.ftz|\.approx|\b(?:mul|add|sub)\.f32", ptx)
        assert re.search(r"ld\.global[\w.:]*\.v4\.b32", ptx)
        assert_no_spills(built, tmp_path)


def test_nothing_that_changes_between_steps_causes_another_build(launches, backend):
    for step, (tensors, offset, position) in enumerate([(1, 0, 0), (16, 1, 1), (3, 2, 16), (5, 3, 2**40)]):
        slots, words = make_slots([64 * step + 1] * tensors, [(FP32, FP32, False)])
        for slot in in_8_bits(slots, [step << 32]):
            slot.coefficients = slot.coefficients._replace(lr=float(step))
        ballots = random_words(4 + step, words + offset)[:, offset:]
        backend.gradients_finite(slots)
        backend.propose(slots, ballots[0], position, VOTER._replace(step=step, seat=step))
        backend.apply(slots, backend.tally(ballots, position, step, TallyRule.COUNT), 4 + step)
        backend.local_step(slots)
    assert len(launches) == 20
    assert len({(one[0].fn, *specialise(*one)[1][1]) for one in launches}) == 5


@pytest.fixture
def fresh_dispatch(monkeypatch):
    monkeypatch.setattr(dispatch, "_triton", {})
    dispatch._warn_of_fallback.cache_clear()


def test_kernels_that_cannot_be_built_give_one_warning_and_the_same_bits(monkeypatch, fresh_dispatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.JITFunction, "run", fail)
    (slots, words), (expected, _) = (
        make_slots([70], [(FP32, FP32, False), (BF16, None, True)]) for _ in "ab"
    )
    kernels = Kernels()
    kernels._native = dispatch._triton_for(CPU)
    with pytest.warns(ThinwireWarning, match="could not build.*Failed to find C compiler") as caught:
        assert whole_step(kernels, slots, words, "cpu") == whole_step(REFERENCE, expected, words, "cpu")
    assert len(caught) == 1 and "could not build" in dispatch._triton_for(CPU)
    assert_same_bits(slots, expected)


def test_a_missing_triton_gives_one_warning(monkeypatch, fresh_dispatch):
    monkeypatch.setitem(sys.modules, "thinwire.kernels.triton", None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    route = dispatch.Route(torch.device("cuda", 0))
    with pytest.warns(ThinwireWarning, match=r"thinwire\[gpu\]") as caught:
        assert Kernels()._backend_for(route) is Kernels()._backend_for(route) is dispatch.reference
    assert len(caught) == 1


def test_importing_thinwire_does_not_import_triton():
    subprocess.run(
        [sys.executable, "-c", "import sys, thinwire; assert 'triton' not in sys.modules"], check=True
    )
