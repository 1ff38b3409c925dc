"""Several processes on one cache folder, which are killed at random moments."""

import random
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

from deltaloom.engine.disk import DiskTier
from deltaloom.errors import CheckpointError
from tests.engine.states import FINGERPRINT, Toy, place_of, size_of, some_tokens

WIDTH, CAP, BRANCHES = 128, 4 << 20, 6
WRITER = "import sys; from tests.engine.test_disk_processes import write; write(*sys.argv[1:])"


def conversation(branch: int) -> list[int]:
    return some_tokens(300) + some_tokens(1200, branch + 1)


def write(folder: str, seed: str, rounds: str) -> None:
    dice, toy = random.Random(seed), Toy(WIDTH)
    print("ready", flush=True)
    sys.stdin.readline()
    for _ in range(int(rounds)):
        tokens = conversation(dice.randrange(BRANCHES))
        toy.compute(tokens := tokens[: dice.randrange(1, len(tokens))])
        with closing(DiskTier(Path(folder), CAP, toy.store, FINGERPRINT)) as tier:
            tier.offer(tokens, place_of(len(tokens)), lambda: print(".", flush=True) is None)


@contextmanager
def writers(folder: Path, count: int, rounds: int):
    """Each starts when it is sent a line, and prints one for each piece that it writes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    commands = [[sys.executable, "-c", WRITER, folder, str(seed), str(rounds)] for seed in range(count)]
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2], bufsize=0, **pipes) for command in commands]
    try:
        assert all(process.stdout.readline().strip() == b"ready" for process in processes)
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()


def restore_all(tier: DiskTier, toy: Toy) -> int:
    """Restores every checkpoint in the folder, checks it and counts it."""
    count = 0
    for tokens in map(conversation, range(BRANCHES)):
        while stored := tier.find(tokens, 0):
            place, tokens = place_of(stored.length), tokens[: stored.length]
            stored.restore(toy.store, place)
            assert toy.stored(place) == toy.bytes_after(tokens)
            tokens, count = tokens[:-1], count + 1
    return count


def test_a_kill_during_a_write_never_leaves_a_bad_checkpoint(tmp_path):
    dice, toy, restored, torn = random.Random(0), Toy(WIDTH), 0, set()
    with writers(tmp_path, 8, 1000) as processes, closing(DiskTier(tmp_path, CAP, toy.store, FINGERPRINT)) as tier:
        for process in processes:
            process.stdin.write(b"\n")
            for _ in range(dice.randrange(20, 100)):
                assert process.stdout.readline()
            process.kill()
            process.wait()
            torn |= set(tmp_path.rglob("*.tmp"))
            restored += restore_all(tier, toy)
    assert torn and restored


def test_two_writers_and_a_reader_share_a_folder_within_its_cap(tmp_path):
    toy = Toy(WIDTH)
    with writers(tmp_path, 2, 60) as processes, closing(DiskTier(tmp_path, CAP, toy.store, FINGERPRINT)) as tier:
        for process in processes:
            process.stdin.write(b"\n")
        deadline = time.monotonic() + 60
        while any(process.poll() is None for process in processes):
            assert time.monotonic() < deadline
            try:
                restore_all(tier, toy)
            except CheckpointError as error:
                assert isinstance(error.__cause__, FileNotFoundError)  # It was evicted after it was found.
        assert [(process.returncode, process.stderr.read()) for process in processes] == [(0, b"")] * 2
        assert restore_all(tier, toy)
    assert size_of(tmp_path) <= CAP
    assert not list(tmp_path.rglob("*.tmp"))
