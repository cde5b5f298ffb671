"""Agrees on who is in the run. protocol.py drives the rest, in this order:

0. founding.py makes the first list.
1. heartbeats.py notes what each process says of itself, and who has fallen silent.
2. proposals.py makes from that the list that this process wants next, if it wants a change.
3. paxos.py chooses one such list, a `View`, for the next epoch, and heartbeat_sender.py spreads it.

It takes Paxos because any member may propose, two may do so at once, and one may die halfway. A proposal is
made up only once a quorum has answered, since one from the middle of an outage would drop everyone else. The
list also says who is reachable, because all must agree on the owners of slices. A process counts as ended if
its port refuses, or, if it cannot be dialled, when it hangs up. So a kill costs no timeout.
"""
