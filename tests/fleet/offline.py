"""Runs a command in a network namespace that has only loopback, so that nothing Ray might try can reach anything."""

import os
import socket
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path
from shutil import which

# Root needs no user namespace, in which it could not read other users' files, and which a system may forbid.
WAYS = ["unshare", "--net"], ["unshare", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


@cache
def offline():
    """The words to put before a command, or None if this machine gives no namespace."""
    ways = [[*way, sys.executable, "-P", __file__] for way in WAYS if which("unshare")]
    return next((way for way in ways if subprocess.run([*way, "true"], capture_output=True).returncode == 0), None)


def is_offline():
    """A kernel's tunnel devices are in every namespace, but are down."""
    import psutil

    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]


def attempts_to_leave():
    """The kernel's count of the connections and packets in this namespace that were for another machine."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


if __name__ == "__main__":
    from fcntl import ioctl

    with socket.socket() as any_socket:
        ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
