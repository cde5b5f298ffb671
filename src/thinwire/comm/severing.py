from thinwire.comm.transport import gloo


def close_gloo_connections(group: object) -> None:  # until its caller has moved
    gloo.cut(group, "this worker has aborted the process group")
