"""A key-value store of this process's, for messages that must not depend on a collective."""

import socket
from datetime import timedelta

import torch.distributed as dist


def serve_store(host: str, timeout: timedelta = timedelta(minutes=5)) -> dist.TCPStore:
    """On a free port. Left to itself, a store on loopback would listen on every interface."""
    port, descriptor = 0, None
    if host == "localhost" or host.startswith("127."):
        listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=descriptor
    )
