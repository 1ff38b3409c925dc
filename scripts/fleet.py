"""Checks replicas on a cluster of two Ray nodes, and times a fleet against independent servers.

    python -m scripts.fleet [MODEL]

Run it from the repository's root, on Linux, with two idle cores. It moves itself to a namespace with no network.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx2
import psutil

from deltaloom.fleet.cluster import OBJECT_STORE_BYTES, connected
from deltaloom.options import KEY_VARIABLE
from tests.fleet.offline import attempts_to_leave, is_offline, offline
from tests.server.running import serving
from tests.server.talk import user, words

MOST_ADDED_MS, LEAST_SHARE = 10, 0.9
PAIRS, ROUNDS, CLIENTS = 60, 5, 8
FLAGS = "--threads", 1, "--context", 2048, "--slots", CLIENTS // 2, "--draft", "off", "--device", "cpu"


def check_cluster():
    """Each node has one CPU, so it takes one replica."""
    os.environ.update({"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', KEY_VARIABLE: "secret"})
    with connected(None):
        import ray
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        address = ray.get_runtime_context().gcs_address
        settings = {"object_store_memory": OBJECT_STORE_BYTES, "dashboard_agent_listen_port": 0}
        second = Node(RayParams(gcs_address=address, num_gpus=0, resources={"TPU": 0}, **settings), head=False)
        try:
            check_config(address)
            assert len(ray.nodes()) == 2
            command = [sys.executable, "-m", "pytest", "-xq", "tests/fleet/on_ray.py"]
            subprocess.run(command, env=os.environ | {"FLEET_CLUSTER": address}, check=True)
        finally:
            second.kill_all_processes(check_alive=False, allow_graceful=True)
    del os.environ["RAY_OVERRIDE_RESOURCES"], os.environ[KEY_VARIABLE]
    print("two nodes: passed", flush=True)


def check_config(address):
    """The documented Serve config, through Ray's own command and behind its proxy."""
    command = [Path(sys.executable).with_name("serve"), "run", "examples/serve.yaml", "--address", address]
    body, path = {"messages": [user("Hello")], "max_tokens": 8, "stream": True}, "/v1/chat/completions"
    http = httpx2.Client(base_url="http://127.0.0.1:8000", trust_env=False, timeout=60)
    with subprocess.Popen(command) as process, http:
        try:
            until(lambda: http.get("/health").is_success)
            assert http.post(path, json=body).status_code == 401
            http.headers["x-api-key"] = "secret"
            assert http.post(path, json=body).text.endswith("data: [DONE]\n\n")
            with http.stream("POST", path, json=body | {"max_tokens": None, "ignore_eos": True}):
                pass
            until(lambda: 'status="499"' in http.get("/metrics").text)  # The client's leaving reaches the replica.
        finally:
            process.send_signal(signal.SIGINT)
    print("Serve config: passed", flush=True)


def until(look):
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        with suppress(httpx2.ConnectError):
            if look():
                return
        time.sleep(0.2)
    raise TimeoutError


def stream(server, prompt, tokens):
    """Gives the seconds until the first token."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    start = time.perf_counter()
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = [(time.perf_counter(), line) for line in response.raise_for_status().iter_lines() if line]
    assert lines[-1][1] == "data: [DONE]"
    return lines[0][0] - start


def throughput(servers, tokens, seed):
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda n: stream(servers[n % len(servers)], words(seed + n, 8), tokens), range(CLIENTS)))
    return CLIENTS * tokens / (time.perf_counter() - start)


@contextmanager
def paused(server):
    """Or Ray's idle work would slow the servers that it is compared with."""
    processes = [root := psutil.Process(server.process.pid), *root.children(recursive=True)]
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            process.resume()


def check_speed(model, tokens):
    with (
        serving(*FLAGS, "--replicas", 2, model=model) as fleet,
        serving(*FLAGS, model=model) as one,
        serving(*FLAGS, model=model) as other,
    ):
        for servers in [fleet], [one, other]:
            throughput(servers, 4, 0)
        pairs = [[1000 * stream(server, words(0, 40), 1) for server in (fleet, one)] for _ in range(PAIRS)]
        added = median(routed - direct for routed, direct in pairs)
        print(f"first token: {median(direct for _, direct in pairs):.1f} ms direct; routing adds {added:.1f} ms")
        shares = []
        for number in range(1, ROUNDS + 1):
            routed = throughput([fleet], tokens, 100 * number)
            with paused(fleet):
                direct = throughput([one, other], tokens, 100 * number)
            time.sleep(0.5)  # For Ray's overdue timers.
            shares.append(routed / direct)
            print(f"round {number}: {routed:.1f} tokens/s from replicas, {direct:.1f} from servers", flush=True)
        print(f"throughput: {median(shares):.1%} of two independent servers'")
        fleet.process.terminate()
        fleet.process.wait()
    return added < MOST_ADDED_MS and median(shares) >= LEAST_SHARE


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="demo", help="The model to time. The cluster runs demo.")
    parser.add_argument("--tokens", type=int, default=64, help="In each timed answer.")
    parser.add_argument("--only", choices=["cluster", "speed"])
    arguments = parser.parse_args()
    if not is_offline():
        prefix = offline() or sys.exit("this machine gives no network namespace")
        os.execvp(prefix[0], [*prefix, sys.executable, "-m", "scripts.fleet", *sys.argv[1:]])
    with TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        os.environ["RAY_TMPDIR"] = logs
        if arguments.only != "speed":
            check_cluster()
        fast = arguments.only == "cluster" or check_speed(arguments.model, arguments.tokens)
    assert attempts_to_leave() == 0
    if not fast:
        sys.exit(f"missed: under {MOST_ADDED_MS} ms added, and {LEAST_SHARE:.0%} of the throughput")


if __name__ == "__main__":
    main()
