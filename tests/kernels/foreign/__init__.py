"""Builds kernel variants for other CPUs, and calls them under an emulator as if they were the extension."""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from thinwire.kernels import _native, native
from thinwire.kernels.types import words_for

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "src/thinwire/kernels/csrc"
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-Wall", "-Werror", f"-I{CSRC}"]
# The registers that an operating system has agreed to save, as bits of XCR0.
SSE_STATE, AVX_STATE, AVX512_STATE = 0x03, 0x07, 0xE7


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        pytest.skip(f"needs {' and '.join(missing)}")


def build_neon(folder):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    sources = [HERE / "driver.c", *(CSRC / name for name in ("dispatch.c", "neon.c", "portable.c"))]
    program = folder / "neon"
    compiler = ["aarch64-linux-gnu-gcc", *FLAGS, "-static", "-pthread", "-DVARIANT=tw_neon"]
    subprocess.run([*compiler, *sources, "-o", program], check=True)
    return RemoteExtension(
        lambda request: (
            subprocess.run(
                ["qemu-aarch64", program], input=request, stdout=subprocess.PIPE, check=True
            ).stdout
        )
    )


def build_avx512(folder):
    """QEMU has no AVX-512. Bochs has, but emulates a whole PC, so each call boots one."""
    require("gcc", "objcopy", "bochs")
    if platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    sources = [HERE / name for name in ("boot.S", "bare.c", "driver.c")]
    sources += [CSRC / name for name in ("dispatch.c", "avx512.c", "avx2.c", "portable.c")]
    bare = ["-static", "-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-Wl,--build-id=none"]
    compiler = ["gcc", *FLAGS, *bare, "-T", HERE / "bare.ld", "-DVARIANT=tw_avx512"]
    subprocess.run([*compiler, *sources, "-lgcc", "-o", folder / "image"], check=True)
    subprocess.run(["objcopy", "-O", "binary", folder / "image"], check=True)
    image, reply = (folder / "image").read_bytes(), folder / "reply"
    (folder / "rom").write_bytes(image[: 2**16])
    (folder / "script").write_text('continue\nwritemem "reply" rdi rsi\nquit\n')

    def call(request, xcr0=AVX512_STATE):
        (folder / "ram").write_bytes(image[2**16 :] + struct.pack("<2Q", xcr0, len(request)) + request)
        reply.unlink(missing_ok=True)
        bochs = subprocess.run(
            ["bochs", "-q", "-f", HERE / "bochsrc", "-rc", "script"],
            cwd=folder,
            env={**os.environ, "TERM": "dumb"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )
        log = (bochs.stdout + bochs.stderr).decode(errors="replace")
        if "display library 'term' not available" in log:
            pytest.skip("needs bochs-term")
        if "Magic breakpoint" not in log:
            raise RuntimeError(f"the program did not reach its end:\n{log}")
        return reply.read_bytes()

    return RemoteExtension(call)


class RemoteExtension:
    """Has the functions of `thinwire.kernels._native`. `call` gets driver.c's reply to a request."""

    def __init__(self, call):
        self.call = call

    def fill_rows(self, *arguments):
        return _native.fill_rows(*arguments)

    def run(self, variant, packed_pass, packed_slots, threads, blocks=None):
        count = len(packed_slots) // native.SLOT.size
        blocks = blocks or bytes(count * native.BLOCKS.size)
        bits, *_, planes, _ = native.PASS.unpack(packed_pass)
        arrays, words = [], 0
        rows = zip(native.SLOT.iter_unpack(packed_slots), native.BLOCKS.iter_unpack(blocks), strict=True)
        for (param, grad, exp_avg, residual, size, word, *rest), (scales, _) in rows:
            widths = [4 if code == native.DTYPE_CODES[torch.float32] else 2 for code in rest[:2]]
            pointers = zip((param, grad, exp_avg, residual), (*widths, 1 if scales else 4, 2), strict=True)
            arrays += [(address, size * width) for address, width in pointers if address]
            arrays += [(scales, 4 * words_for(size))] if scales else []
            words = max(words, word + words_for(size))
        bit_array = (bits, 8 * words * planes)
        counts = struct.pack("<2q", bit_array[1], count)
        head = struct.pack("<2q", 0, threads) + packed_pass + counts + read([bit_array]) + packed_slots
        reply = self.call(head + blocks + read(arrays))
        write([bit_array, *arrays], reply[1:])
        return reply[0] == 0

    def tally(self, variant, packed_tally, threads):
        ballots, levels, stride, words, *_, voters, planes, _ = native.TALLY.unpack(packed_tally)
        data = read([(ballots, 8 * ((voters - 1) * stride + words))])
        write([(levels, 8 * words * planes)], self.call(struct.pack("<2q", 1, threads) + packed_tally + data))


def read(arrays):
    return b"".join(ctypes.string_at(address, size) for address, size in arrays if size)


def write(arrays, data):
    assert len(data) == sum(size for _, size in arrays)
    start = 0
    for address, size in arrays:
        ctypes.memmove(address, data[start : start + size], size)
        start += size
