"""The bytes that a rank receives, as the kernel counts them."""

import os
import socket
import stat
import struct
from contextlib import contextmanager, suppress


def socket_bytes():
    """What the kernel has received for this process's TCP connections."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # no TCP socket, or the listing's own descriptor
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                own = socket.socket(fileno=descriptor)
                try:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                finally:
                    own.detach()
                total += struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return total


@contextmanager
def counting(world, into):
    before = socket_bytes()
    world.barrier()
    yield
    world.barrier()
    into.append(socket_bytes() - before)
