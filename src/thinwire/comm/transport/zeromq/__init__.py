"""The wire over ZeroMQ, whose CURVE encrypts and authenticates every connection. Only this package knows it.

A process has one listening socket, in listener.py, and a socket for each connection that it opens, in
dialler.py. libzmq's own thread moves the bytes and sends the heartbeats, so neither needs the GIL.
We redial ourselves, since ZeroMQ would hide that messages were lost, and why a call fails.
"""

from thinwire.comm.transport.zeromq.wire import ZeroMQWire

__all__ = ["ZeroMQWire"]
