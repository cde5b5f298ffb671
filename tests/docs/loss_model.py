"""The model that the guides' loops train."""

from torch import nn

from tests.support.ranks import make_params


class Model(nn.Module):
    """It returns its loss."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        for param, values in zip(self.parameters(), make_params((4, 4), (4,), (1, 4), (1,)), strict=True):
            param.data = values.data

    def forward(self, batch):
        return self.head(self.hidden(batch).tanh()).square().mean()
