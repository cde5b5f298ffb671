"""All that is peculiar to Gloo. Other code uses only the names below."""

from torch.distributed import ProcessGroupGloo as BareGroup

from thinwire.comm.transport.gloo.collectives import cut, transport_of
from thinwire.comm.transport.gloo.errors import raised
from thinwire.comm.transport.gloo.rendezvous import connect

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
REQUIREMENT = "Gloo needs all TCP ports open between the workers"

__all__ = ["INTERFACE_VARIABLE", "REQUIREMENT", "BareGroup", "connect", "cut", "raised", "transport_of"]
