"""The memory that a process will hold at its fullest: what its program allocates, and allowances for the rest.

The allowances are measured with CPython on Linux, as docs/memory.md describes.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from deltaloom.backends.footprint import Footprint
from deltaloom.options import EngineOptions
from deltaloom.plan.buffers import Sizes

INTERPRETER_BYTES = 63 << 20  # Python, NumPy and the other libraries that every start imports.

# For each token of the vocabulary: what a tokenizer keeps, and what parsing a tokenizer.json takes besides.
GGUF_TOKEN_BYTES = 120
JSON_TOKEN_BYTES = 240
PARSED_TOKEN_BYTES = 420

SHORTLIST_TOKEN_BYTES = 24  # For each token of the vocabulary: its score, and the room to rank it.
REQUEST_BYTES = 256 << 10  # A running request's thread and objects.
HELD_TOKEN_BYTES = 96  # A token of a request: in the tokenizer, then in lists and in the prefix cache.
PENALISED_TOKEN_BYTES = 128  # A distinct token of a request, while its sampler is made.
EDIT_BYTES = 12  # The same, in the draw of each row that gets an output.
ADAPTER_COPIES = 3  # Of adapters' F16 bytes, which the heap may keep: their stacks, and their files' values in F32.
DISK_BYTES = 12 << 20  # The pieces that the cache folder's threads hash, read and write. A toy model has fewer.

SERVER_BYTES = 26 << 20  # FastAPI, uvicorn, Jinja and llguidance.
GRAMMAR_TOKEN_BYTES = 200  # For each token of the vocabulary: llguidance's tables, which the server builds at start.
LEXER_STATES, LEXER_STATE_BYTES = 10_000, 500  # What a running grammar may build.
MOST_CONNECTIONS = 1024  # The official clients open up to 1,000.
CONNECTION_BYTES = 20 << 10  # With the longest head of a request, unfinished.
QUEUE_BYTES, QUEUE_TOKEN_BYTES = 12 << 20, 512  # The latter is for the logprobs of one full context.
# Parsing, rendering and tokenising the one request that is being read, at the limits below, and the remembered turns.
READING_BYTES, READING_TOKEN_BYTES = 16 << 20, 400


def tokenizer_bytes(vocab: int, *, gguf: bool) -> int:
    return vocab * (GGUF_TOKEN_BYTES if gguf else JSON_TOKEN_BYTES)


def queue_bytes(context: int) -> int:
    """What the server lets requests hold outside the slots: bodies, prompts, compiled grammars and logprobs."""
    return QUEUE_BYTES + QUEUE_TOKEN_BYTES * context


def body_bytes(context: int) -> int:
    """The largest body that the server reads."""
    return (1 << 20) + 16 * context


def text_bytes(context: int) -> int:
    """The most text that is tokenised with no sign that it fits the context."""
    return (128 << 10) + 8 * context


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes by part. `allocations` are exact, and `allowances` are bounds. Both are in the host's memory.

    `gpu` is exact too. It counts towards the host's total unless the GPU has memory of its own.
    """

    allocations: Mapping[str, int]
    allowances: Mapping[str, int]
    gpu: Mapping[str, int]
    gpu_apart: bool

    @property
    def parts(self) -> dict[str, int]:
        return {**self.allocations, **self.allowances}

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values()) + self.gpu_bytes - self.card_bytes

    @property
    def gpu_bytes(self) -> int:
        return sum(self.gpu.values())

    @property
    def card_bytes(self) -> int:
        return self.gpu_bytes * self.gpu_apart

    @property
    def idle_bytes(self) -> int:
        """What is held before any weight is loaded."""
        return self.allowances["interpreter"] + self.allowances["tokenizer"]


class Room(NamedTuple):
    """Bytes of the host's memory, and of what a GPU's driver gives, which may be a part of the same."""

    host: int
    card: int

    @staticmethod
    def of(memory: MemoryPlan) -> "Room":
        return Room(memory.total_bytes, memory.gpu_bytes)

    def holds(self, memory: MemoryPlan) -> bool:
        return memory.total_bytes <= self.host and memory.gpu_bytes <= self.card

    def towards(self, most: "Room", share: float) -> "Room":
        """With that share of what is left below `most`."""
        return Room(*(min(used + int(share * (top - used)), top) for used, top in zip(self, most, strict=True)))


def plan_memory(
    footprint: Footprint, sizes: Sizes, options: EngineOptions, *, gguf: bool, gpu_apart: bool, adapter_bytes: int = 0
) -> MemoryPlan:
    """`gguf` says where the tokenizer comes from. `adapter_bytes` of the weights are adapters'."""
    vocab, context = sizes["vocab"], sizes["context"]
    request = REQUEST_BYTES + HELD_TOKEN_BYTES * context + PENALISED_TOKEN_BYTES * min(context, vocab)
    draw = EDIT_BYTES * min(context, vocab) + vocab // 8
    allowances = Counter(
        interpreter=INTERPRETER_BYTES + SERVER_BYTES,
        tokenizer=tokenizer_bytes(vocab, gguf=gguf),
        requests=request * sizes["sequences"] + draw * sizes["outputs"],
        server=queue_bytes(context) + READING_BYTES + READING_TOKEN_BYTES * context,
        connections=MOST_CONNECTIONS * CONNECTION_BYTES,
        grammars=vocab * GRAMMAR_TOKEN_BYTES + LEXER_STATES * LEXER_STATE_BYTES * sizes["sequences"],
    )
    allowances.update(footprint.allowances(sizes, quantising=bool(options.get("quant"))))
    if sizes["shortlist"]:
        allowances["shortlist"] = vocab * SHORTLIST_TOKEN_BYTES
    allocations, gpu = footprint.allocations(sizes), footprint.gpu_allocations(sizes)
    if options.get("cache_dir"):
        allowances["disk"] = min(DISK_BYTES, sum((allocations + gpu)[part] for part in ("weights", "state")))
    if adapter_bytes:
        allowances["loader"] += ADAPTER_COPIES * adapter_bytes
        if (holder := gpu or allocations)["weights"]:  # The reference program has only the loader's copy.
            holder.update(weights=-adapter_bytes, adapters=adapter_bytes)
    if not gguf:  # Parsing ends before the first step, so it can use what only steps will touch.
        untouched = sum(allocations[part] for part in ("state", "snapshots", "kv", "tables"))
        allowances["tokenizer"] += max(vocab * PARSED_TOKEN_BYTES - untouched, 0)
    return MemoryPlan(dict(allocations), dict(allowances), dict(gpu), gpu_apart)
