"""Ports for the servers that cannot be told to choose their own."""

import socket


def free_port():
    """Returns a port that the kernel gives to nobody else while its server starts.

    A closed connection keeps it in TIME_WAIT, where only a bind that names it can take it.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()  # the side that closes first is the one that waits
        return listener.getsockname()[1]
