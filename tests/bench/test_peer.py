from pathlib import Path

import pytest

from deltaloom.bench.launch import Question
from deltaloom.bench.peer import Peer
from deltaloom.bench.processes import ChildError
from tests.bench.fake_peer import SERVER, fake_peer

MODEL = Path("model.gguf")
HELLO = Question("Hello", chat=True)


def test_a_speed_is_the_median_after_its_own_warm_up_with_our_threads_and_flash_attention(tmp_path):
    fake = fake_peer(tmp_path)
    assert Peer(tmp_path, MODEL, 3).rates(512, 64, repeats=3) == [50, 20]
    assert fake.calls()[-1] == "-m model.gguf -t 3 -fa on -dev none -p 512 -n 64 -r 3 -o json"


def test_the_peer_quantises_its_kv_when_we_do(tmp_path):
    fake = fake_peer(tmp_path)
    Peer(tmp_path, MODEL, 1, "q8").rates(0, 64)
    assert "-ctk q8_0 -ctv q8_0" in fake.calls()[-1]


def test_the_server_is_asked_once_it_is_ready_and_then_stopped(tmp_path):
    fake = fake_peer(tmp_path)
    assert Peer(tmp_path, MODEL, 1).launch(8192, HELLO).prompt_tokens == 7
    assert "-c 8192 -np 1 --host 127.0.0.1" in fake.calls()[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [("sys.exit('bad magic')", r"failed \(exit status 1\)\s+bad magic"), ("print('[]')", "printed no speed")],
)
def test_a_failure_of_llama_bench_is_told_in_its_own_words(tmp_path, body, message):
    fake_peer(tmp_path, bench=body)
    with pytest.raises(ChildError, match=message):
        Peer(tmp_path, MODEL, 1).rates(0, 64)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit('bad magic')", r"did not get ready \(exit status 1\)\s+bad magic"),
        (SERVER.replace("503 if self.health else 200", "400"), "status 400"),
    ],
    ids=["dies", "refuses"],
)
def test_so_is_a_failure_of_the_server(tmp_path, body, message):
    fake_peer(tmp_path, server=body)
    with pytest.raises(ChildError, match=message):
        Peer(tmp_path, MODEL, 1).launch(8192, HELLO)
