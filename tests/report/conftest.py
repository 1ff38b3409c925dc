import pytest

from deltaloom.bench import bandwidth


@pytest.fixture(scope="package", autouse=True)
def small_probe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bandwidth, "THREAD_BYTES", 1 << 20)
        yield
