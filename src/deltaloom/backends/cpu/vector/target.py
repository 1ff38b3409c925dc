"""The family of processors that code is being compiled for, which need not be this machine's."""

from collections.abc import Iterator
from contextlib import contextmanager

_families: list[str] = []


def family() -> str:
    """As `Isa.family` names it."""
    return _families[-1]


@contextmanager
def targeting(name: str) -> Iterator[None]:
    _families.append(name)
    try:
        yield
    finally:
        _families.pop()
