"""Muon that never waits for the link."""

from typing import Literal, cast

from torch import nn
from torch.optim.optimizer import ParamsT

from thinwire.comm import GroupLike
from thinwire.optim.local_sgd import LocalSGD
from thinwire.optim.plain.muon import DEFAULT_BETAS, DEFAULT_LR, LocalMuon


class StreamingMuon(LocalSGD):
    """Muon for slow links: each worker steps on its own, while the model is synced in the background.

    Parts of the model, called fragments, take turns on the link. A worker sends how far a fragment has moved,
    in a bit or two per value. All workers apply the mean move, and keep the steps that they took meanwhile.
    A step waits only if the link has fallen far behind. A worker that is alone runs plain Muon.

    Hidden matrices get Muon's step, with Nesterov momentum and a factor of `0.2 * sqrt(max(rows, columns))`.
    Embeddings, the head and vectors get AdamW's.

    `model.eval()` and `model.state_dict()` give the weights that the workers have in common. Call `sync()` at
    the end of the run, so that those include the last steps. The other members are those of `LocalSGD`.

    Args:
        params: the model, its `named_parameters()`, or groups of them, as for `Muon`.
        lr: the learning rate of both kinds of step. Start at twice the rate that suits AdamW.
        weight_decay: decoupled weight decay. Start at half of AdamW's.
        betas: AdamW's betas. The first is also Muon's momentum.
        bits: what a worker may send per parameter and step. "auto" sends what the link carries. With a
            number, a run in a torch process group repeats bit for bit.
        offload: whether the common weights are kept, encoded and updated on the host. False uses the
            parameters' device, and needs `step()` to run on the default stream. Workers may differ in this.
        group: a torch process group, an `ElasticGroup`, or None for torch's default group.
        max_skips: `NonFiniteError` is raised after this many syncs in a row that no worker could join.

    Examples:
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
