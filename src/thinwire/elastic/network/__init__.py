"""From a wire's links up to collectives. Each part uses only those above it:

router.py       sends a message to any process, straight or through one that both ends can reach
streams.py      long messages that arrive once and in order, although links come and go
owner.py        the work of the process that owns a slice
connection.py   the streams among one set of members, and their owners
collectives.py  a `Group` on a connection

Control messages have a connection of their own, so that heartbeats never queue behind tensors. Owners tally a
vote as it arrives, so a vote through a hub takes one round trip. They only pass on the slices of a compressed
mean: its error feedback then stays in the members' checkpoints, and its bits stay those of a fixed group.
"""
