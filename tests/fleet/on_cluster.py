"""The documented command for a cluster, on one of a single node. `test_fleet.py` runs these offline, in order."""

import json
import os
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import yaml

from deltaloom.errors import OptionError
from deltaloom.fleet.cluster import connected
from deltaloom.options import KEY_VARIABLE
from tests.fleet.documented import ON_A_CLUSTER
from tests.fleet.offline import attempts_to_leave, is_offline
from tests.server.running import PATIENCE, serving
from tests.test_docs import ROOT

RESOURCES = {"CPU": 2, "memory": 10 << 30}  # What one of the documented replicas reserves.


@pytest.fixture(scope="module")
def ray():
    assert is_offline()
    with TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        variables = {"RAY_TMPDIR": logs, "RAY_OVERRIDE_RESOURCES": json.dumps(RESOURCES), KEY_VARIABLE: "none"}
        with patch.dict(os.environ, variables), connected(None):
            import ray

            os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # Or `auto` might find another's.
            yield ray
    assert attempts_to_leave() == 0


@pytest.fixture
def flags(tmp_path):
    return *ON_A_CLUSTER[1:], "--replicas", 1, "--cache-dir", tmp_path


def states(ray):
    """Of the applications that are not on their way out."""
    return {application.status for application in ray.serve.status().applications.values()} - {"DELETING"}


def test_a_replica_that_cannot_load_ends_the_server_with_its_error_and_no_traceback(ray, flags, tmp_path):
    with serving(*flags, model=tmp_path / "missing.gguf") as server:
        assert server.process.wait(PATIENCE) == 1
        *_, line = server.log.splitlines()  # On a busy machine, Ray first warns that the replica is slow to start.
        assert "Traceback" not in server.log
    assert line.startswith("error: a replica did not start: ") and "missing.gguf" in line
    assert not states(ray)


def test_a_replica_reserves_its_share_of_the_cluster_until_the_server_stops(ray, flags):
    with serving(*flags) as server:
        assert server.openai.completions.create(model="any", prompt="Once", max_tokens=1).usage.completion_tokens == 1
        server.until(lambda: not ray.available_resources().keys() & RESOURCES.keys())
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert not states(ray)


def test_sigterm_to_a_server_that_waits_for_room_ends_it_and_withdraws_its_replicas(ray, flags):
    with serving(*flags, "--threads", RESOURCES["CPU"] + 1) as server:
        server.until(lambda: states(ray) == {"DEPLOYING"}, PATIENCE)
        server.process.terminate()
        assert server.process.wait(PATIENCE) > 0  # Not aborted.
        assert "SIGTERM received" not in server.log and "error: " not in server.log
    assert not states(ray)


def test_the_serve_config_fits_rays_schema_and_builds(ray):
    """`scripts/fleet.py` runs it."""
    from ray.serve.schema import ServeDeploySchema

    (application,) = ServeDeploySchema.model_validate(
        yaml.safe_load((ROOT / "examples/serve.yaml").read_text())
    ).applications
    build = resolve_name(application.import_path)
    assert isinstance(build(application.args), ray.serve.Application)
    with pytest.raises(OptionError, match="threads"):
        build(application.args | {"engine": {"threads": -1}})
