"""Two replicas on a real Ray. `test_fleet.py` runs these offline, in order, in one process.

`scripts/fleet.py` runs them on a cluster of two nodes too, whose address it puts in FLEET_CLUSTER.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address
from itertools import pairwise
from tempfile import TemporaryDirectory

import anthropic
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from deltaloom import LLM
from deltaloom.engine.disk_folder import HEADS
from deltaloom.formats.adapter import write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from tests.backends.test_adapters import seeded_adapter
from tests.fleet.documented import LOCAL
from tests.fleet.offline import attempts_to_leave, is_offline
from tests.server.running import serving
from tests.server.talk import CONTEXT, DIALECTS, Chat, user, words

KEY = "none"  # What the clients of `Server` send.
SYSTEM = words(0, 60)
CHECKPOINTS = f"{HEADS}/*.ckpt"
ENDLESS = {"extra_body": {"ignore_eos": True}, "model": "any", "stream": True}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    source, folder = open_checkpoint("demo"), tmp_path_factory.mktemp("pirate", numbered=False)
    write_adapter(folder, seeded_adapter(source.spec, source.tensors, 8, 0, 1, 1.5), source)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def fleet(adapter, folder):
    assert is_offline()
    model, *flags = LOCAL
    flags += ["--api-key", KEY, "--context", CONTEXT, "--slots", 4, "--threads", 1, "--device", "cpu"]
    flags += ["--draft", "off", "--adapter", adapter, "--cache-dir", folder]
    if cluster := os.environ.get("FLEET_CLUSTER"):
        flags += ["--ray-address", cluster]
    # Not pytest's folder, whose path is too long for a socket.
    with TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        env = os.environ if cluster else os.environ | {"RAY_TMPDIR": logs}
        with serving(*flags, model=model, env=env) as server:
            server.http.headers["x-api-key"] = KEY
            yield server


@pytest.fixture(scope="module")
def cold(adapter):
    with LLM("demo", context=CONTEXT, slots=1, snapshots=0, draft="off", threads=1, adapter=adapter) as llm:
        yield llm


def by_replica(fleet, name):
    families = text_string_to_metric_families(fleet.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"deltaloom_{name}"]
    return {sample.labels["replica"]: sample.value for sample in samples}


def converse(fleet, cold, talk, questions):
    """Gives what was said in each turn, which is what one engine with no cache says."""
    messages, turns = [{"role": "system", "content": SYSTEM}] if talk.system else [], []
    for question in questions:
        turns.append(said := talk.ask(question, max_tokens=12))
        messages.append(user(question))
        assert said.text == cold.chat(messages, max_tokens=12, temperature=0, think=False, adapter="none").text
        messages.append({"role": "assistant", "content": said.text})
    return turns


def wait_until_ended(processes):
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    deadline = time.monotonic() + 60
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process
                time.sleep(0.05)


def replica_of(stream):
    return stream.response.headers["x-deltaloom-replica"]


def test_conversations_with_one_system_prompt_spread_and_each_stays_with_its_state(fleet, cold):
    homes = []
    fleet.http.event_hooks["response"] = [lambda response: homes.append(response.headers["x-deltaloom-replica"])]
    for number, dialect in enumerate(DIALECTS * 2):
        talk = dialect(fleet, stream=number < 3, system=SYSTEM)
        turns = converse(fleet, cold, talk, [words(10 * number + turn + 1, 30) for turn in range(4)])
        for before, after in pairwise(turns):
            assert after.cached_tokens >= before.prompt_tokens - 16  # Less the generation prompt.
    fleet.http.event_hooks["response"] = []
    # The shared folder would give hits on any replica.
    assert homes == ([homes[0]] * 4 + [homes[4]] * 4) * 3 and homes[0] != homes[4]


def test_a_burst_is_answered_as_by_one_engine_and_with_the_adapter_that_each_request_names(fleet, cold):
    def ask(number):
        model = "pirate" if number % 2 else "none"
        body = {"prompt": words(number // 2, 5), "max_tokens": 24, "temperature": 0}
        text = fleet.openai.completions.create(model=model, **body).choices[0].text
        assert text == cold.generate(adapter=model, **body).text
        return text

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(ask, range(12)))
    assert texts[::2] != texts[1::2]
    assert [model.id for model in fleet.openai.models.list()] == ["demo", "pirate"]


def test_the_key_and_the_limits_are_a_single_servers(fleet):
    def status(content=b"{}", **headers):
        return fleet.http.post("/v1/chat/completions", content=content, headers=headers).status_code

    assert status(**{"x-api-key": "wrong"}) == 401
    assert status(origin="https://example.com") == status(host="example.com") == 403
    assert status(b"[" * 100) == status(b"{") == status(b'{"messages": 3}') == 400
    assert status(b" " * (2 << 20)) == 413
    assert fleet.http.get("/metrics", headers={"x-api-key": ""}).status_code == 401
    assert fleet.http.get("/health", headers={"x-api-key": ""}).json() == {"status": "ok"}
    assert fleet.http.get("/nothing").status_code == 404
    assert fleet.http.post("/tokenize/").headers["location"] == "/tokenize"
    with pytest.raises(openai.BadRequestError, match="longer than the context"):  # Large enough for the object store.
        fleet.openai.completions.create(model="any", prompt=[300] * 2 * CONTEXT)


def test_a_client_that_leaves_has_its_work_cancelled(fleet):
    with fleet.openai.chat.completions.create(messages=[user("Go on")], **ENDLESS):
        fleet.until(lambda: fleet.metric("requests_running") == 1)
    fleet.until(lambda: fleet.metric("requests_total", status="499") == 1)
    fleet.until(lambda: fleet.metric("requests_running") == 0)
    fleet.logged("/v1/chat/completions 499")


def test_everything_listens_on_loopback(fleet):
    addresses = [ip_address(each.laddr.ip) for each in psutil.net_connections() if each.status == "LISTEN"]
    assert len(addresses) > 5
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses), addresses


def test_a_killed_replicas_streams_raise_and_its_conversation_goes_on_from_the_folder(fleet, cold, folder):
    talk, files = Chat(fleet), set(folder.glob(CHECKPOINTS))
    (first,) = converse(fleet, cold, talk, [words(99, 100)])
    asked = range(first.prompt_tokens - 16, first.prompt_tokens)  # Where the generation prompt begins.
    fleet.until(lambda: any(int(path.name.split("-")[1]) in asked for path in set(folder.glob(CHECKPOINTS)) - files))
    messages = [user(words(99, 100))]
    streams = [
        fleet.openai.chat.completions.create(messages=messages, **ENDLESS),
        fleet.openai.responses.create(input=messages, **ENDLESS),
        fleet.anthropic.messages.create(messages=messages, max_tokens=CONTEXT, **ENDLESS),
    ]
    (victim,) = set(map(replica_of, streams))
    psutil.Process(int(victim.rpartition("/")[2])).kill()
    for stream, error in zip(streams, (openai.APIError, openai.APIError, anthropic.APIStatusError), strict=True):
        with pytest.raises(error, match="the replica for this request has stopped"):
            list(stream)

    said = talk.ask("And then?", max_tokens=12)
    messages += [{"role": "assistant", "content": first.text}, user("And then?")]
    assert said.text == cold.chat(messages, max_tokens=12, temperature=0, think=False, adapter="none").text
    assert said.cached_tokens >= asked.start
    fleet.until(lambda: len(by_replica(fleet, "kv_pages").keys() - {victim}) == 2, patience=120)


def test_sigterm_to_every_process_lets_a_stream_finish_and_none_has_tried_to_reach_another_machine(fleet):
    children = (front := psutil.Process(fleet.process.pid)).children(recursive=True)
    chunks = fleet.openai.chat.completions.create(messages=[user("Go on")], max_tokens=1000, **ENDLESS)
    for process in front, *children:  # As systemd does.
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert fleet.process.wait(120) == 0
    wait_until_ended(children)
    assert attempts_to_leave() == 0
