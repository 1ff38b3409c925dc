"""Hub names, against a stand-in hub on the loopback interface."""

import errno
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, file_download, hf_hub_download, scan_cache_dir, try_to_load_from_cache

from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.headers import read_headers
from deltaloom.formats.hub import headers as hub_headers
from deltaloom.formats.hub import repository
from deltaloom.formats.hub.cache import find_cached
from deltaloom.formats.locate import locate
from deltaloom.report.plan import report_plan
from tests.formats.files import read_whole_gguf, write_llama_folder, write_llama_gguf, write_parts, write_split_demo


class Hub(ThreadingHTTPServer):
    """Serves `files` as the repository o/r."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.commit = "c" * 40
        self.next_commit = None  # The main branch moves to it once a file has been sent.
        self.requests = 0
        self.downloads = []  # The name and first byte of each.
        self.cut_at = None  # No byte from here on is sent.
        self.ranges = True  # Whether it heeds a request for part of a file.
        self.refusal = None  # A status and headers, for every request.
        self.substitute = None  # What is sent in place of a file, whose description stays true.
        self.storage = None  # Another server, to which requests for a file's content are redirected.
        self.tokens = set()  # The Authorization header of each request.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        hub.tokens.add(self.headers.get("Authorization"))
        wanted = re.fullmatch(r"/o/r/resolve/(\w+)/(.+)", self.path.replace("/main/", f"/{hub.commit}/"))
        commit, name = wanted.groups() if wanted else (None, None)
        if hub.refusal:
            self.answer(hub.refusal[0], headers=hub.refusal[1])
        elif self.path.split("?")[0] == "/api/models/o/r":
            listing = {"id": "o/r", "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.answer(200, json.dumps(listing).encode())
        elif hub.storage and self.command == "GET":
            self.answer(302, headers={"Location": f"http://127.0.0.1:{hub.storage.server_port}{self.path}"})
        elif hub.substitute and self.command == "GET":
            self.answer(200, hub.substitute)
        elif name in hub.files:
            content = hub.files[name]
            span = self.headers.get("Range") if hub.ranges else None
            first, last = (span or "0-").removeprefix("bytes=").split("-")
            start, stop = int(first), int(last or len(content) - 1) + 1
            etag = hashlib.sha256(name.encode() + content).hexdigest()
            headers = {"ETag": f'"{etag}"', "X-Repo-Commit": commit, "Content-Length": stop - start}
            if self.command == "GET":
                hub.downloads.append((name, start))
                hub.commit = hub.next_commit or hub.commit
            self.answer(206 if span else 200, content[:stop][start : hub.cut_at], headers)
        else:
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET


def point_at(monkeypatch, port):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@contextmanager
def serving():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))  # Between its retries.
    for module in repository, hub_headers:
        monkeypatch.setattr(module, "ANSWER_SECONDS", 120)  # However busy this machine is.
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 120)
    with serving() as server:
        point_at(monkeypatch, server.server_port)
        yield server


@pytest.fixture
def folder_files(tmp_path):
    return {path.name: path.read_bytes() for path in write_llama_folder(tmp_path / "source").iterdir()}


@pytest.fixture
def gguf_bytes(tmp_path):
    return write_llama_gguf(tmp_path / "source.gguf").read_bytes()


def test_a_folder_is_fetched_once_into_the_shared_cache_and_then_needs_no_hub(hub, folder_files, gguf_bytes):
    hub.files = folder_files | {"pytorch_model.bin": b"unwanted", "m-Q8_0.gguf": gguf_bytes}
    first = open_checkpoint("o/r")
    assert first.name == "o/r"
    assert sorted(name for name, _ in hub.downloads) == sorted(folder_files)
    assert isinstance(try_to_load_from_cache("o/r", "model.safetensors"), str)
    hub.requests = 0
    assert open_checkpoint("o/r").spec == first.spec
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("o/r", "m-Q4_K_M.gguf"),
        ("o/r:q4_k_m", "m-Q4_K_M.gguf"),
        ("o/r:UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("o/r:big/model.F16.gguf", "big/model.F16.gguf"),
        ("o/r:F16", "big/model.F16.gguf"),
        ("o/r:m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_picks_one_gguf_file(hub, gguf_bytes, name, chosen):
    files = ["m-BF16", "m-UD-Q4_K_M", "m-Q4_K_M", "m-Q8_0", "mmproj-F16", "mtp-F16", "big/model.F16"]
    hub.files = {f"{file}.gguf": gguf_bytes for file in files} | {"config.json": b"{}"}
    open_checkpoint(name)
    hub.requests = 0
    open_checkpoint(name)
    assert (hub.downloads, hub.requests) == ([(chosen, 0)], 0)


@pytest.fixture
def part_files(tmp_path):
    content = read_whole_gguf(write_llama_gguf(tmp_path / "m.gguf", tensors={"rope_freqs.weight": np.ones(8, "f")}))
    return {f"Q8_0/{path.name}": path.read_bytes() for path in write_parts(tmp_path / "m-Q8_0.gguf", *content, 3)}


def test_every_part_of_a_split_model_is_fetched_even_after_an_interruption(hub, part_files):
    hub.files = part_files
    hf_hub_download("o/r", min(part_files))
    assert len(open_checkpoint("o/r:Q8_0").tensors) == 13
    hub.requests = 0
    open_checkpoint("o/r")
    assert ([name for name, _ in hub.downloads], hub.requests) == (list(part_files), 0)


@pytest.fixture
def split_files(tmp_path):
    write_split_demo(trunk := tmp_path / "trunk.gguf", sidecar := tmp_path / "sidecar.gguf")
    return {"m-Q8_0.gguf": trunk.read_bytes(), "MTP/mtp-m-Q4_0.gguf": sidecar.read_bytes()}


def test_a_models_sidecar_is_fetched_with_it_and_then_needs_no_hub(hub, split_files):
    hub.files = split_files | {"MTP/mtp-m-BF16.gguf": b"", "mtp-other-Q8_0.gguf": b""}
    assert open_checkpoint("o/r").spec.mtp
    hub.requests = 0
    assert open_checkpoint("o/r").spec.mtp
    assert ([name for name, _ in hub.downloads], hub.requests) == (list(split_files), 0)


@pytest.mark.parametrize("files", ["folder_files", "part_files", "split_files"])
def test_planning_fetches_only_the_config_or_headers_and_agrees_with_the_download(hub, request, monkeypatch, files):
    monkeypatch.setattr(hub_headers, "BLOCK_BYTES", 8192)
    hub.files = request.getfixturevalue(files)
    if config := hub.files.get("config.json"):
        hub.files["config.json"] = json.dumps(json.loads(config) | {"dtype": "float32"}).encode()

    def summary():
        name, spec, tensors = read_headers("o/r", None, None)
        return name, spec, {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    remote = summary()
    assert 8192 * len(hub.downloads) < sum(map(len, hub.files.values())) / 4
    assert report_plan("o/r", {"device": "reference"}).model == "o/r"
    assert find_cached("o/r", None) is None
    open_checkpoint("o/r")
    hub.requests = 0
    assert (summary(), hub.requests) == (remote, 0)


def test_planning_does_not_take_a_whole_file_for_a_part_of_it(hub, gguf_bytes, monkeypatch):
    monkeypatch.setattr(hub_headers, "BLOCK_BYTES", 8192)
    hub.files, hub.ranges, hub.cut_at = {"m.gguf": gguf_bytes}, False, 100
    with pytest.raises(ModelError, match=r"Run `hf download o/r m\.gguf` first"):
        report_plan("o/r", {})


def test_planning_and_fetching_follow_a_redirect_and_show_the_token_only_to_the_hub(hub, gguf_bytes, monkeypatch):
    monkeypatch.setattr(hub_headers, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with serving() as hub.storage:
        hub.files = hub.storage.files = {"m.gguf": gguf_bytes}
        assert read_headers("o/r", None, None)[1] == open_checkpoint("o/r").spec
    assert (hub.tokens, hub.storage.tokens) == ({"Bearer made-up"}, {None})


def test_a_split_model_in_a_folder_of_its_own_takes_the_sidecar_at_the_root(hub, split_files, tmp_path):
    parts = write_parts(tmp_path / "m-Q8_0.gguf", *read_whole_gguf(tmp_path / "trunk.gguf"), 2)
    hub.files = {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
    hub.files["mtp-m-Q4_0.gguf"] = split_files["MTP/mtp-m-Q4_0.gguf"]
    assert read_headers("o/r", None, None)[1].mtp
    assert open_checkpoint("o/r").sidecar.name == "mtp-m-Q4_0.gguf"


def test_a_commit_during_a_download_does_not_scatter_the_model(hub, folder_files):
    hub.files, hub.next_commit = folder_files, "d" * 40
    assert {path.name for path in locate("o/r")[1].iterdir()} == folder_files.keys()


def test_without_symbolic_links_the_cache_holds_one_copy(hub, gguf_bytes, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    hub.files = {"m.gguf": gguf_bytes}
    model = locate("o/r")[1]
    assert [path for path in Path(constants.HF_HUB_CACHE).rglob("*") if path.stat().st_size > 50_000] == [model]
    assert (model.read_bytes(), try_to_load_from_cache("o/r", "m.gguf")) == (gguf_bytes, str(model))


def test_a_page_that_came_in_place_of_a_file_is_not_resumed_from(hub, gguf_bytes):
    hub.files, hub.substitute = {"m.gguf": gguf_bytes}, b"<html>Please log in</html>"
    with pytest.raises(ModelError, match="did not come in the size"):
        locate("o/r")
    hub.substitute = None
    assert locate("o/r")[1].read_bytes() == gguf_bytes


def test_a_single_file_is_fetched_in_place_of_what_a_stale_index_lists(hub, folder_files):
    hub.files = folder_files | {"model.safetensors.index.json": b'{"weight_map": {"a": "gone.safetensors"}}'}
    assert locate("o/r")[1] == find_cached("o/r", None)


def test_no_sidecar_is_fetched_for_a_model_with_its_own_head(hub, split_files):
    hub.files = split_files | {"m-Q8_0.gguf": locate("demo")[1].read_bytes()}
    assert (open_checkpoint("o/r").spec.mtp, hub.downloads) == (True, [("m-Q8_0.gguf", 0)])


def test_a_sidecar_that_cannot_be_fetched_costs_only_a_warning(hub, split_files, caplog):
    hub.cut_at = len(split_files["m-Q8_0.gguf"])
    hub.files = split_files | {"MTP/mtp-m-Q4_0.gguf": bytes(2 * hub.cut_at)}
    assert not open_checkpoint("o/r").spec.mtp
    assert "hf download o/r MTP/mtp-m-Q4_0.gguf" in caplog.text


def test_a_cached_file_still_needs_no_hub_after_others_are_fetched_from_a_later_commit(hub, folder_files, gguf_bytes):
    hub.files = folder_files | {"m-Q4_0.gguf": gguf_bytes, "m-Q8_0.gguf": gguf_bytes}
    first = locate("o/r:Q4_0")[1]
    hub.commit = "d" * 40
    second = locate("o/r:Q8_0")[1]
    for name in "config.json", "tokenizer.json":  # As a tool that wants only the tokenizer does.
        hf_hub_download("o/r", name)
    hub.requests = 0
    assert [locate(name)[1] for name in ("o/r:Q4_0", "o/r:Q8_0", "o/r")] == [first, second, second]
    assert hub.requests == 0


def test_a_cached_file_is_not_taken_for_the_type_that_it_was_made_from(hub, gguf_bytes):
    hub.files = {"m-BF16-Q4_K_M.gguf": gguf_bytes, "m-BF16.gguf": gguf_bytes}
    assert [locate(name)[1].name for name in ("o/r:Q4_K_M", "o/r:BF16")] == list(hub.files)


def test_a_download_that_fills_the_disk_leaves_what_was_cached_usable(hub, gguf_bytes, monkeypatch):
    def full(path, _):
        path.write_bytes(b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.files = {"m-Q4_0.gguf": gguf_bytes, "m-Q8_0.gguf": gguf_bytes}
    first = locate("o/r:Q4_0")[1]
    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(ModelError, match="No space left"):
        locate("o/r:Q8_0")
    assert find_cached("o/r", "Q4_0") == first
    assert try_to_load_from_cache("o/r", "m-Q4_0.gguf") == str(first)


def test_a_file_too_large_for_plain_http_is_left_to_the_library(hub, gguf_bytes, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 100)
    monkeypatch.setattr(repository, "hf_hub_download", lambda repo, name, **_: name)
    hub.files = {"m-BF16.gguf": gguf_bytes}
    assert (locate("o/r:BF16")[1], hub.downloads) == (Path("m-BF16.gguf"), [])


def test_an_interrupted_download_resumes_where_it_stopped(hub, folder_files, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10_000)
    hub.files, hub.cut_at = folder_files, 100_000
    with pytest.raises(ModelError, match="resumes"):
        open_checkpoint("o/r")
    assert scan_cache_dir(constants.HF_HUB_CACHE).incomplete_size_on_disk == 100_000  # So it can be pruned.
    hub.cut_at, hub.downloads = None, []
    open_checkpoint("o/r")
    assert hub.downloads == [("model.safetensors", 100_000)]
    assert Path(try_to_load_from_cache("o/r", "model.safetensors")).read_bytes() == folder_files["model.safetensors"]


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, folder_files):
    hub.files = folder_files | {"config.json": b'{"model_type": "gpt2"}'}
    with pytest.raises(ModelError, match="architecture 'gpt2'"):
        open_checkpoint("o/r")
    assert hub.downloads == [("config.json", 0)]


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("o/typo", [], "no folder 'o/typo' here, and the hub has no such model"),
        ("o/r--r", [], "not a valid hub name"),
        ("o/r", ["README.md"], "neither a GGUF file nor a safetensors model"),
        ("o/r:Q2_K", ["m-Q8_0.gguf"], r"no Q2_K file.* m-Q8_0\.gguf"),
        ("o/r:Q8_0", ["config.json", "model.safetensors"], "no GGUF files.*--quant"),
        ("o/r:Q8_0", ["m-Q8_0-00001-of-00002.gguf", "m-Q4_0.gguf"], "no Q8_0 file"),
        ("o/r", ["../m-Q8_0.gguf", "/m-Q8_0.gguf", "C:m-Q8_0.gguf"], "neither a GGUF file"),
    ],
)
def test_a_name_that_selects_nothing_says_why(hub, name, files, message):
    hub.files = dict.fromkeys(files, b"")
    with pytest.raises(ModelError, match=message):
        open_checkpoint(name)
    assert not hub.downloads


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ((401, {"X-Error-Code": "RepoNotFound"}), "no such model.*hf auth login"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "rejects the token"),
        ((503, {}), "HTTP 503"),
        ((200, {}), "cannot fetch o/r"),  # A captive portal.
    ],
)
def test_a_refusal_is_explained(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(ModelError, match=message):
        open_checkpoint("o/r")


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_hub_is_given_up_on_whatever_the_librarys_timeout(monkeypatch, listening):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(repository, "ANSWER_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        point_at(monkeypatch, server.getsockname()[1])
        with pytest.raises(ModelError, match=r"fetch o/r: the hub at http://127.* cannot be reached.* path, or demo"):
            open_checkpoint("o/r")


def test_offline_mode_asks_nothing_and_offers_what_is_cached(hub, gguf_bytes, monkeypatch):
    hub.files = {"m-Q4_0.gguf": gguf_bytes}
    locate("o/r")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    with pytest.raises(ModelError, match=r"o/r:Q8_0 while HF_HUB_OFFLINE.* need no hub: o/r:m-Q4_0\.gguf"):
        open_checkpoint("o/r:Q8_0")
    assert (open_checkpoint("o/r:m-Q4_0.gguf").spec.architecture, hub.requests) == ("llama", 0)
