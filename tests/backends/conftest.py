import pytest

from tests.backends.harness import BACKENDS, Backend, reference


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request: pytest.FixtureRequest) -> Backend:
    """Each back end that is compared with the reference."""
    return BACKENDS[request.param]


@pytest.fixture(scope="session", params=["reference", *BACKENDS])
def any_backend(request: pytest.FixtureRequest) -> Backend:
    return BACKENDS.get(request.param, reference)
