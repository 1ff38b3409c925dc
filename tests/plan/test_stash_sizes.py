from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

from deltaloom.backends.backend import load_program
from deltaloom.engine.sizing import fit
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.plan.stash_sizes import StashSizes, rollback_bytes
from tests.backends.harness import fetch

LARGE = Path(__file__).parents[3] / "shared" / "data" / "configs" / "Qwen3.5-27B.json"


@pytest.mark.parametrize(("slots", "depth"), [(1, 1), (3, 4), (8, 16)])
def test_each_size_follows_its_formula_and_is_what_the_program_holds(tiny_checkpoint, device, slots, depth):
    options = {"device": device, "slots": slots, "draft": depth, "context": 64}
    fitted = fit(tiny_checkpoint.spec, tiny_checkpoint.tensors, options)
    sizes, row = StashSizes.of(fitted.plan), 4 * slots * (depth + 4)
    assert sizes == StashSizes(3 * row * 8, 3 * row * 256, 3 * row * 512, 3 * row * 1024, row * 256, 16 * slots)
    with closing(load_program(device, fitted.plan, tiny_checkpoint.tensors, 1)) as program:
        for kind, nbytes in asdict(sizes).items():
            assert nbytes == sum(fetch(program, name).nbytes for name in program.plan.used if name.endswith(kind))
    assert (
        0
        <= (fitted.memory.gpu or fitted.memory.allocations)["stashes"] - (sizes.total_bytes - sizes.carries)
        < 13 * 4096
    )  # Whole pages.


def test_without_drafting_there_are_no_stashes_and_no_head(tiny_checkpoint):
    fitted = fit(tiny_checkpoint.spec, tiny_checkpoint.tensors, {"draft": "off"})
    assert fitted.memory.allocations["stashes"] == fitted.memory.allocations["draft head"] == 0
    assert not any(name.startswith("layers.4.") for name in fitted.plan.used)


@pytest.mark.skipif(not LARGE.exists(), reason="Qwen's configs are not part of the repository")
def test_the_27b_stashes_take_under_a_tenth_of_a_state_for_each_draft():
    plan = fit(*read_bare_config(LARGE, None), {"draft": 4, "slots": 4}, available=2**40).plan
    assert rollback_bytes(plan) > 4 * 4 * 48 * 48 * 128 * 128 * 4 > 10 * StashSizes.of(plan).total_bytes
