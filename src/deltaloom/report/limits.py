"""The limits that no kernel passes on this machine, as measured now."""

from dataclasses import asdict, astuple, dataclass

from deltaloom.backends.backend import backend
from deltaloom.backends.cpu.peaks import peak_rates
from deltaloom.bench.bandwidth import PASSES, read_bandwidth
from deltaloom.machine import usable_cores
from deltaloom.options import Device
from deltaloom.progress import Progress

QUICK_PASSES = 3  # With them, a probe takes about 0.15 s of each core.


@dataclass(frozen=True)
class Limits:
    """Each is for one second. A multiply-add is two operations."""

    read_bytes: float
    int8_ops: float
    float_ops: float

    def peak(self, int8: bool) -> float:
        return self.int8_ops if int8 else self.float_ops

    def as_dict(self) -> dict[str, float]:
        return {f"{name}_per_second": rate for name, rate in asdict(self).items()}

    def __or__(self, other: "Limits") -> "Limits":
        """The higher of each, since other work can only lower a reading."""
        return Limits(*map(max, astuple(self), astuple(other)))


def measure_limits(device: Device, threads: int, progress: Progress, passes: int = PASSES) -> Limits:
    """The CPU's bandwidth is the best of that many `passes` over memory, in each of two ways."""
    if rates := backend(device).card_rates():
        return Limits(*rates)
    threads = min(threads, usable_cores())
    return Limits(read_bandwidth(threads, passes), *peak_rates(threads, progress))
