"""How work is cut up for a device. The figures for GPUs come from reasoning about them: none has been timed."""

from dataclasses import dataclass
from typing import NamedTuple

MOST_THREADS = 256  # In a workgroup. Every device has that many.


class Tile(NamedTuple):
    """What one workgroup of a product computes. No tile changes a bit of any result."""

    rows: int  # It divides the 16 rows of a panel.
    panels: int  # At most four, and no more than the slices.


@dataclass(frozen=True)
class Tuning:
    tiles: tuple[Tile, ...]  # A batch takes the first that holds its rows, or else the last.
    slices: int  # Threads that share the depth of one column of a product.
    splits: int  # Workgroups that share the pages of one row's attention.
    sharers: int  # Threads that share one token of a page in attention. At most four.
    sampler_threads: int
    subgroups: bool = True  # Whether to reduce with them, where the device has them.
    eager: bool = True  # Whether to compile every tile at load, so that no request waits for one.

    def tile(self, rows: int) -> Tile:
        return next((tile for tile in self.tiles if rows <= tile.rows), self.tiles[-1])


# Few rows want many small workgroups, to keep the memory busy. Many rows want 64 sums in each thread's registers.
HARDWARE = Tuning(
    (Tile(1, 1), Tile(4, 2), Tile(8, 2), Tile(16, 2), Tile(16, 4)),
    slices=16,
    splits=16,
    sharers=4,
    sampler_threads=1024,
)

# A software driver pays for each thread and each line that it compiles, and ends any thread after 65,535 turns of
# its loops.
SOFTWARE = Tuning((Tile(1, 2), Tile(8, 2)), slices=2, splits=16, sharers=1, sampler_threads=256, eager=False)
