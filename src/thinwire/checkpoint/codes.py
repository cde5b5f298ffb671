"""8-bit momentum as it loads. Only its values can be averaged or split: not codes, and not scales."""

from typing import Any

import torch
from torch import Tensor

from thinwire.checkpoint.reader import Reader
from thinwire.checkpoint.state import fill
from thinwire.comm.regions import Box, box_of
from thinwire.comm.shards import is_sharded
from thinwire.kernels.codes import dequantize
from thinwire.optim.voting.momentum import CODES, SCALES


def as_fp32(node: Any, scales_of: dict[str, str]) -> Any:
    """The encoded tree with `exp_avg` in place of codes and scales. It notes their names in `scales_of`."""
    if not isinstance(node, dict) or "dict" not in node:
        return node
    coded = {key: value for key, value in node["dict"] if key in (CODES, SCALES)}
    pairs = [[key, as_fp32(value, scales_of)] for key, value in node["dict"] if key not in (CODES, SCALES)]
    if coded:
        scales_of[coded[CODES]["tensor"]] = coded[SCALES]["tensor"]
        pairs.append(["exp_avg", coded[CODES]])
    return {"dict": pairs}


def read_mean(reader: Reader, codes: str, scales: str, param: Tensor | None) -> Tensor:
    """The mean of the workers' values, cut as `param` is."""
    pairs = list(zip(reader.of_each_worker(codes), reader.of_each_worker(scales), strict=True))
    total = torch.zeros(pairs[0][0].shape, dtype=torch.float64, device="cpu")
    for pair in pairs:
        total += dequantize(*pair)
    mean = total.div_(len(pairs)).float()
    if param is None or not is_sharded(param) or mean.shape != param.shape:
        return mean
    block = mean[box_of(param, codes).within(Box.whole(mean.shape))]
    return fill(torch.empty_like(param, dtype=mean.dtype), block)
