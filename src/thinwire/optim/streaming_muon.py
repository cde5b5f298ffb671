"""Muon that never waits for the link."""

from typing import Literal, cast

from torch import nn
from torch.optim.optimizer import ParamsT

from thinwire.comm import GroupLike
from thinwire.optim.local_sgd import LocalSGD
from thinwire.optim.plain.muon import DEFAULT_BETAS, DEFAULT_LR, LocalMuon


class StreamingMuon(LocalSGD):
    """Each worker takes Muon's steps on its own weights, while fragments of the model take turns on the link.

    A worker sends a fragment's move in a bit or two a value. All apply the same outer step to the mean of
    the moves, and keep the steps that they took meanwhile. That runs in the background, so a step
    waits only if the link has fallen behind. Alone, it is plain Muon.

    `model.eval()` and `model.state_dict()` give the weights that the workers have in common. `sync()` also
    brings in the last steps.

    Args:
        params: the model, its `named_parameters()`, or groups of them, as for `Muon`. Hidden matrices get
            Muon's step, and embeddings, the head and vectors AdamW's.
        lr: for both. Start at twice the rate that suits AdamW.
        weight_decay: decoupled, as AdamW's.
        betas: AdamW's. The first is also Muon's momentum.
        bits: what a worker may send for each parameter and step. With a number, a run in a fixed group
            repeats bit for bit. "auto" sends what the link carries.
        offload: False keeps the common weights and the flights' arithmetic on the GPU, not on the host.
        group: as for `Lion`: a torch process group, an `ElasticGroup`, or None for the default one.
        max_skips: this many flights in a row that nobody could take part in raise `NonFiniteError`.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
        >>> optimizer = StreamingMuon(model, lr=3e-3, bits=0.2)
        >>> optimizer.orthogonalized
        ['1.weight']
        >>> model(torch.tensor(3))[0].backward()
        >>> optimizer.step()

    Papers: Streaming DiLoCo, arXiv 2501.18512, and MuLoCo, arXiv 2505.23725.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = DEFAULT_LR,
        weight_decay: float = 0.0,
        *,
        betas: tuple[float, float] = DEFAULT_BETAS,
        bits: float | Literal["auto"] = "auto",
        offload: bool = True,
        group: GroupLike = None,
        max_skips: int = 32,
    ) -> None:
        if bits is None:
            raise ValueError('bits must be "auto" or a positive number, not None')
        super().__init__(
            LocalMuon(params, lr, betas, weight_decay),
            bits=bits,
            offload=offload,
            group=group,
            max_skips=max_skips,
        )

    @property
    def orthogonalized(self) -> list[str]:
        """The names of the hidden matrices."""
        return cast(LocalMuon, self.inner).orthogonalized
