"""A key-value store of this process's, for messages that must not depend on a collective."""

import socket
from datetime import timedelta

import torch.distributed as dist


def serve_store(host: str, timeout: timedelta = timedelta(minutes=5)) -> dist.TCPStore:
    """Starts a store on a free port of `host`."""
    port = 0
    descriptor = None
    # Left to itself, a store on loopback would listen on every interface.
    if host == "localhost" or host.startswith("127."):
        listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        descriptor = listener.detach()
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )
