"""Runs a command in a network namespace that has only loopback, so that nothing Ray might try can reach anything."""

import os
import socket
import struct
import subprocess
import sys
from pathlib import Path
from shutil import which

UNSHARE = ["unshare", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def is_possible():
    return bool(which("unshare")) and subprocess.run(offline(["true"]), capture_output=True).returncode == 0


def offline(command):
    return [*UNSHARE, sys.executable, "-P", __file__, *command]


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
