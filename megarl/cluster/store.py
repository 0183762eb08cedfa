"""A key-value store of this process's, for messages that must not depend on a collective."""

import socket
from datetime import timedelta

import torch.distributed as dist


def serve_store(
    host: str, timeout: timedelta = timedelta(minutes=5), port: int = 0
) -> dist.TCPStore:
    """Starts a store on `host`, by default on a free port."""
    descriptor = None
    # Left to itself, a store on loopback would listen on every interface.
    if host == "localhost" or host.startswith("127."):
        listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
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
