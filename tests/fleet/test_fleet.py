import subprocess
import sys

import pytest
from typer.testing import CliRunner

from deltaloom.cli.main import app
from deltaloom.errors import OptionError
from deltaloom.fleet.launch import RAY_BYTES, RAY_REPLICA_BYTES, local_share
from tests.fleet.offline import offline
from tests.test_docs import ROOT

GIB = 1 << 30


def test_replicas_on_a_real_ray():
    """As one test, since all that talks to a Ray must share its namespace, and each Ray is to serve many cases."""
    if not offline():
        pytest.skip("Ray is only tested with no network, and this machine gives no network namespace")
    files = (f"tests/fleet/{name}.py" for name in ("on_ray", "on_cluster", "in_process"))
    command = [*offline(), sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_local_replicas_share_the_cores_and_the_memory_that_ray_leaves():
    free = RAY_BYTES + 4 * (RAY_REPLICA_BYTES + 5 * GIB)
    assert local_share({"slots": 2}, 4, 9, free) == {"slots": 2, "threads": 2, "memory": 4 * GIB, "device": "cpu"}
    assert local_share({}, 4, 2, free)["threads"] == 1
    given = {"threads": 3, "memory": 5 * GIB, "device": "vulkan"}
    assert local_share(given, 4, 9, free) == given
    assert "device" not in local_share({}, 1, 9, free)  # One replica may have the GPU.
    for options, available in ({"memory": 6 * GIB}, free), ({}, RAY_BYTES):
        with pytest.raises(OptionError, match="free for each of 4 replicas"):
            local_share(options, 4, 9, available)


def refusal(*flags):
    error = CliRunner().invoke(app, ["serve", "demo", "--port", "0", *flags]).exception
    assert isinstance(error, OptionError)
    return str(error)


@pytest.fixture
def never_ray(monkeypatch):
    monkeypatch.setattr("deltaloom.fleet.launch.connected", None)
    monkeypatch.setattr("deltaloom.server.visits.show_log", lambda: None)


def test_mistakes_are_refused_before_ray_is_started(never_ray):
    assert "needs --replicas" in refusal("--ray-address", "auto")
    assert "HOST:PORT" in refusal("--replicas", "2", "--ray-address", "ray://127.0.0.1:10001")
    assert "the model's maximum" in refusal("--replicas", "1", "--context", "99999999", "--device", "cpu")


def test_without_ray_the_extra_is_named(never_ray, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "ray extra" in refusal("--replicas", "2")
