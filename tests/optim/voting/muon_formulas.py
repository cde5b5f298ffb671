"""Muon's formula, worked out from singular values."""

import torch


def newton_schulz(matrix):
    """The iteration acts on each singular value by itself."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vh
