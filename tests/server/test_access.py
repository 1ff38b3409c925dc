"""Who may call the server."""

import os
import socket

import pytest

from tests.server.running import serving
from tests.server.test_refusals import HELLO, refusal

PAGE = "https://chat.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}


@pytest.fixture(scope="module")
def keyed():
    flags = "--context", 256, "--allow-origin", f"{PAGE}/", "--allow-host", "Box.example"
    with serving(*flags, env=os.environ | {"DELTALOOM_API_KEY": "sesame"}) as server:
        yield server


@pytest.mark.parametrize("host", ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:8000", ""])
def test_a_strangers_name_for_this_machine_is_refused(server, dialect, host):
    assert "--allow-host" in refusal(server.http.post(dialect.path, json=HELLO, headers={"host": host}), 403)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000", "box.example:1"])
def test_local_and_allowed_names_are_served(keyed, host):
    assert keyed.http.get("/health", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("origin", [PAGE, "null", "http://localhost:3000"])
def test_no_web_page_can_call_it(server, origin):
    headers = {"origin": origin, "content-type": "text/plain"}
    message = refusal(server.http.post("/v1/completions", json=HELLO, headers=headers), 403)
    assert origin in message and "--allow-origin" in message
    assert "access-control-allow-origin" not in server.http.options("/v1/messages", headers=headers | PREFLIGHT).headers


def test_only_an_allowed_origin_gets_cors(keyed):
    preflight = keyed.http.options("/v1/messages", headers={"origin": PAGE, **PREFLIGHT})
    answer = keyed.http.post("/v1/messages", json=HELLO, headers={"origin": PAGE, "x-api-key": "sesame"})
    for response in preflight, answer:
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)
    assert {"retry-after", "request-id"} <= set(answer.headers["access-control-expose-headers"].split(", "))
    refusal(keyed.http.post("/v1/messages", json=HELLO, headers={"origin": f"{PAGE}.evil", "x-api-key": "sesame"}), 403)


@pytest.mark.parametrize("headers", [{}, {"x-api-key": b"s\xe9same"}, {"authorization": "Basic sesame"}])
def test_all_but_health_needs_the_key(keyed, dialect, headers):
    assert "API key" in refusal(keyed.http.post(dialect.path, json=HELLO, headers=headers), 401)
    statuses = [keyed.http.get(path, headers=headers).status_code for path in ("/metrics", "/v1/models", "/health")]
    assert statuses == [401, 401, 200]


def test_each_client_sends_the_key_in_its_own_way(keyed):
    for client in keyed.openai, keyed.anthropic:
        assert client.with_options(api_key="sesame").models.list().data[0].id == "demo"
    assert "sesame" not in keyed.log


def test_it_listens_on_loopback_unless_told(server):
    assert "at http://127.0.0.1:" in server.log


def error_of(*flags):
    """With a model that does not exist, so the error shows what was checked before it."""
    with serving(*flags, model="absent.gguf") as server:
        assert server.process.wait() == 1 and "Traceback" not in server.log
        return server.log


def test_another_address_needs_a_key_or_an_explicit_refusal_of_one():
    assert "--api-key" in error_of("--host", "0.0.0.0")
    assert "absent.gguf" in error_of("--host", "0.0.0.0", "--no-api-key")
    assert "absent.gguf" in error_of("--host", "0.0.0.0", "--api-key", "sesame")
    assert "API key" in error_of("--host", "0.0.0.0", "--api-key", "")


def test_a_busy_port_fails_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in error_of("--port", taken.getsockname()[1])
