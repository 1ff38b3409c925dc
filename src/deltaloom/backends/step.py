"""The one step function: a ragged batch in, sampled tokens out. It prefills, decodes and verifies alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.program import Program, Span
from deltaloom.errors import PlanError
from deltaloom.plan.buffers import Sizes
from deltaloom.plan.inputs import PAGE_TOKENS, Extent, Phase, pages_for


@dataclass(frozen=True)
class Edits:
    """Changes to the logits of distinct tokens, as `plan.kernels.SAMPLE` applies them."""

    tokens: NDArray[np.int32]
    penalties: NDArray[np.float32]
    biases: NDArray[np.float32]

    @classmethod
    def none(cls) -> "Edits":
        return cls(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.float32))

    def setting(self, token: int, penalty: float, bias: float) -> "Edits":
        """A copy in which the token has this edit."""
        others = self.tokens != token
        columns = (self.tokens, token), (self.penalties, penalty), (self.biases, bias)
        return Edits(*(np.append(column[others], column.dtype.type(value)) for column, value in columns))


@dataclass(frozen=True)
class Draw:
    """How one row's next token is drawn. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # Taken modulo 2^64.
    edits: Edits | None = None
    mask: NDArray[np.int32] | None = None  # A bit for each token that is allowed, 32 to a word.


class Carry(NamedTuple):
    """How a sequence uses its stash in one step, as `plan.kernels` describes. The default uses none."""

    stash: int = 0
    pending: int = 0
    write_back: bool = False
    tentative: bool = False


NO_CARRY = Carry()


@dataclass(frozen=True)
class Chunk:
    """One sequence's share of a step: `tokens` from `position` on. Its last len(draws) rows get an output.

    `slot` and the pending rows of `carry` must hold the sequence's state at `position`, unless that is 0. `pages` are
    the sequence's KV pages in order, up to the chunk's end at least. In the draft phase a chunk has one token, and
    follows the sequence's own tokens, or else the draft that output number `guess` of the last run made. `adapter` is
    its number in `plan.adapters`.
    """

    slot: int
    position: int
    tokens: Sequence[int]
    pages: Sequence[int]
    draws: Sequence[Draw] = ()
    carry: Carry = NO_CARRY
    guess: int = -1
    adapter: int = 0

    @property
    def attended(self) -> int:
        """The tokens that its rows attend to, summed over the rows."""
        return len(self.tokens) * (2 * self.position + 1 + len(self.tokens)) // 2


@dataclass(frozen=True)
class Outputs:
    """A token for each draw of the batch, in order, and its unedited logit.

    Whole rows of logits stay with the program, which may be a GPU, until they are asked for. Ask before the next step.
    """

    tokens: list[int]
    token_logits: list[float]
    program: Program
    rows: range

    def __getitem__(self, rows: slice) -> "Outputs":
        return Outputs(self.tokens[rows], self.token_logits[rows], self.program, self.rows[rows])

    @property
    def logits(self) -> NDArray[np.float32]:
        vocab = self.program.plan.sizes["vocab"]
        return self.program.read(Span("logits", self.rows.start * vocab, self.rows.stop * vocab)).reshape(-1, vocab)

    def logits_of(self, row: int) -> NDArray[np.float32]:
        return self[row : row + 1].logits.ravel()


def run_step(program: Program, batch: Sequence[Chunk], phase: Phase = "model") -> Outputs:
    """Advances every sequence of the batch. A batch that is refused changes no state."""
    extent = write_batch(program, batch, phase)
    program.run(extent)
    return Outputs(*program.drawn(extent.outputs), program, range(extent.outputs))


def write_shortlist(program: Program, tokens: NDArray[np.int32]) -> None:
    """Sets the tokens that the draft phase chooses from. Only those that change cost anything."""
    _require(_within((tokens.min(), tokens.max()), program.plan.sizes["vocab"]), "a listed token out of range")
    program.view("shortlist")[:] = tokens


def write_batch(program: Program, batch: Sequence[Chunk], phase: Phase = "model") -> Extent:
    """Checks every index that a kernel will follow, and fills those of the input tables that the plan uses."""
    sizes = program.plan.sizes
    _check_batch(batch, sizes, phase)

    def put(table: str, index: Any, values: Any) -> None:
        if table in program.plan.used:
            program.view(table)[index] = values

    row = output = longest = attended = 0
    for sequence, chunk in enumerate(batch):
        count = len(chunk.tokens)
        rows, end = slice(row, row + count), chunk.position + count
        pages = chunk.pages[: pages_for(end)]
        put("tokens", rows, chunk.tokens)
        put("positions", rows, range(chunk.position, end))
        put("row_sequences", rows, sequence)
        put("row_adapters", rows, chunk.adapter)
        put("output_adapters", slice(output, output + len(chunk.draws)), chunk.adapter)
        put("spans", sequence, (rows.start, rows.stop))
        put("sequence_slots", sequence, chunk.slot)
        put("carries", sequence, chunk.carry)
        put("guess_rows", rows, chunk.guess)
        put("page_table", (sequence, slice(len(pages))), pages)
        for back, draw in enumerate(chunk.draws, -len(chunk.draws)):
            edits = len(draw.edits.tokens) if draw.edits else 0
            seed = [(draw.seed >> shift ^ 1 << 31) % (1 << 32) - (1 << 31) for shift in (0, 32)]  # As signed words.
            top_k = min(draw.top_k, sizes["vocab"])
            put("output_rows", output, rows.stop + back)
            put("draw_counts", output, (end + back, top_k, *seed, edits, draw.mask is not None))
            put("draw_levels", output, (draw.temperature, draw.top_p, draw.min_p))
            if draw.edits:
                put("edit_tokens", (output, slice(edits)), draw.edits.tokens)
                put("edit_amounts", (output, slice(edits), 0), draw.edits.penalties)
                put("edit_amounts", (output, slice(edits), 1), draw.edits.biases)
            if draw.mask is not None:
                put("masks", output, draw.mask)
            output += 1
        row += count
        longest = max(longest, end)
        attended += chunk.attended
    return Extent(row, len(batch), output, longest, attended, phase)


def _check_batch(batch: Sequence[Chunk], sizes: Sizes, phase: Phase) -> None:
    _require(0 < len(batch) <= sizes["sequences"], "no sequences, or too many")
    _require(sum(len(chunk.tokens) for chunk in batch) <= sizes["rows"], "too many rows")
    stashes = [chunk.carry.stash for chunk in batch if chunk.carry.pending or chunk.carry.tentative]
    _require(len(set(stashes)) == len(stashes), "a stash twice")
    _require(sum(len(chunk.draws) for chunk in batch) <= sizes["outputs"], "too many outputs")
    _require(len({chunk.slot for chunk in batch}) == len(batch), "a slot twice")
    for chunk in batch:
        end = chunk.position + len(chunk.tokens)
        _require(0 <= chunk.slot < sizes["slots"], "a slot out of range")
        _require(0 <= chunk.position <= end <= sizes["context"], "a chunk outside the context")
        _require(_within(chunk.tokens, sizes["vocab"]), "a token id out of range")
        _require(0 <= chunk.adapter <= sizes.get("adapters", 0), "an adapter out of range")
        _check_carry(chunk, sizes, phase)
        _require(len(chunk.pages) * PAGE_TOKENS >= end, "too few pages")
        _require(_within(chunk.pages, sizes["pages"]), "a page out of range")
        _require(len(chunk.draws) <= len(chunk.tokens), "more outputs than rows")
        for draw in chunk.draws:
            _require(draw.temperature >= 0 and draw.top_k >= 0, "a negative temperature or top-k")
            if draw.edits and len(edited := draw.edits.tokens):
                in_range = _within((edited.min(), edited.max(), len(edited) - 1), sizes["vocab"])
                _require(in_range, "an edited token out of range")


def _check_carry(chunk: Chunk, sizes: Sizes, phase: Phase) -> None:
    (stash, pending, write_back, tentative), rows = chunk.carry, len(chunk.tokens)
    _require(0 <= stash < sizes["stashes"] and 0 <= pending <= sizes["stash_rows"], "a stash's row out of range")
    _require(bool(rows or write_back), "an empty chunk that flushes nothing")
    if phase == "draft":
        _require(rows == len(chunk.draws) == 1 and chunk.position > 0, "a draft that is not one row after a prefix")
        _require(-1 <= chunk.guess < sizes["outputs"], "a guess out of range")
    elif tentative:
        _require(pending * (not write_back) + rows <= sizes["stash_rows"], "more tentative rows than a stash holds")
    else:
        _require(write_back or not pending, "settled rows after pending ones")
    _require(bool(chunk.position or not rows or not (pending or tentative)), "a stash in use at position 0")


def _within(values: Sequence[int], limit: int) -> bool:
    return not len(values) or (min(values) >= 0 and max(values) < limit)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise PlanError(f"the batch has {fault}")
