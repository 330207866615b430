"""A real Mooncake master, and a process that lends it memory."""

import fcntl
import socket
import struct
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ..servers import free_port, running

_SET_FLAGS, _UP = 0x8914, 1  # Linux's SIOCSIFFLAGS and IFF_UP.


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_isolated.py instead"
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


@contextmanager
def mooncake_store(folder, port=None, size="256MB", options=()):
    """Yields a tier's settings, and the master's process."""
    raise_loopback()
    programs = Path(find_spec("mooncake").origin).parent
    port, lender_port = port or free_port(), free_port()
    master = [programs / "mooncake_master", f"--rpc_port={port}", f"--metrics_port={free_port()}"]
    lender = [programs / "mooncake_client", "--host=127.0.0.1", f"--port={lender_port}"]
    lender += [f"--master_server_address=127.0.0.1:{port}", "--metadata_server=P2PHANDSHAKE"]
    lender += [f"--global_segment_size={size}", "--protocol=tcp"]
    with (
        running([*master, *options], folder / "master", port) as process,
        running(lender, folder / "lender", lender_port),
    ):
        settings = {"type": "mooncake", "master": f"127.0.0.1:{port}"}
        yield settings | {"local_hostname": "127.0.0.1"}, process
