from thinwire.comm.serialization import Payload as Parcel  # noqa: F401 (until its callers have moved)
