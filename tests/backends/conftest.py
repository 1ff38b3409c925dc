import os
from collections.abc import Callable

import numpy as np
import pytest

from deltaloom.backends.cpu import library, team
from deltaloom.formats.dtypes import WEIGHT_TYPES
from deltaloom.progress import silent
from tests.backends.harness import BACKENDS, ISAS, Backend, reference

FENCE = 1 << 16


def _prepared(request: pytest.FixtureRequest) -> Backend:
    """Compiles at once the types that the chosen tests name, since each compilation starts its own processes."""
    if isa := ISAS.get(request.param.removeprefix("cpu-")):
        names = " ".join(item.name for item in request.session.items if request.param in item.name)
        library.prepare(isa, [dtype for dtype in WEIGHT_TYPES if dtype.name in names], os.cpu_count() or 1, silent)
    return BACKENDS.get(request.param, reference)


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request: pytest.FixtureRequest) -> Backend:
    """Each back end that is compared with the reference."""
    return _prepared(request)


@pytest.fixture(scope="session", params=["reference", *BACKENDS])
def any_backend(request: pytest.FixtureRequest) -> Backend:
    return _prepared(request)


@pytest.fixture
def fences_hold(monkeypatch: pytest.MonkeyPatch) -> Callable[[], bool]:
    """Fences the CPU team's memory in. Says whether the fences that were put up since it was last asked are whole."""
    fences = []

    def fenced(nbytes):
        block = np.full(nbytes + 2 * FENCE, 0xA5, np.uint8)
        block[FENCE : FENCE + nbytes] = 0
        fences.extend([block[:FENCE], block[FENCE + nbytes :]])
        return block[FENCE : FENCE + nbytes]

    def hold():
        whole = [(fences.pop() == 0xA5).all() for _ in range(len(fences))]
        return bool(whole) and all(whole)

    monkeypatch.setattr(team, "allocate", fenced)
    return hold
