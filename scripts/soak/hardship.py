"""A small disk that can be filled and damaged, and a cap on memory. Both are the kernel's, and need root on Linux."""

import errno
import os
import random
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

DISK_BYTES = 128 << 20


@dataclass(frozen=True)
class Disk:
    root: Path

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    def fill(self) -> None:
        """Takes all that is free now."""
        with (self.root / "ballast").open("ab", buffering=0) as ballast:
            for piece in bytes(1 << 20), bytes(1 << 10):
                try:
                    while True:
                        ballast.write(piece)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

    def empty(self) -> None:
        (self.root / "ballast").unlink(missing_ok=True)

    def damage(self, dice: random.Random) -> None:
        """Changes one byte in about a quarter of the checkpoint files."""
        for path in self.cache.rglob("*.ckpt"):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                if dice.random() < 0.25:
                    at = dice.randrange(os.fstat(file.fileno()).st_size)
                    os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


@contextmanager
def small_disk(scratch: Path) -> Iterator[Disk]:
    """An ext4 image. The files of a tmpfs would count against the cap on memory."""
    image, root = scratch / "disk.img", scratch / "disk"
    root.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m0", image, f"{DISK_BYTES >> 10}k"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["mount", "-o", "loop", image, root], check=True)
    try:
        yield Disk(root)
    finally:
        subprocess.run(["umount", root], check=True)


@contextmanager
def memory_cap(parent: Path, nbytes: int) -> Iterator[list[str]]:
    """Makes a cgroup in `parent`, and gives the words that start a command in it. Past the cap, it is killed."""
    (group := parent / f"deltaloom-soak-{os.getpid()}").mkdir()
    try:
        (limit,) = (path for name in ("memory.max", "memory.limit_in_bytes") if (path := group / name).exists())
        limit.write_text(str(nbytes))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()
