"""A CPU with AVX-512 may use only the registers that its operating system saves."""

import struct

import pytest

from tests.kernels import foreign


@pytest.mark.bochs
def test_the_fastest_variant_that_the_os_enables_comes_first(tmp_path):
    call = foreign.build_avx512(tmp_path).call
    request = struct.pack("<2q", 2, 1)  # serve_choice in driver.c
    assert call(request, foreign.AVX512_STATE) == b"avx512"
    assert call(request, foreign.AVX_STATE) == b"avx2"
    assert call(request, foreign.SSE_STATE) == b"portable"
