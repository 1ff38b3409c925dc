"""Which shaders run a step of the fused plan, with which settings, over how many workgroups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

from deltaloom.backends.vulkan.panels import PANEL, Panels
from deltaloom.backends.vulkan.tuning import MOST_THREADS, Tile, Tuning
from deltaloom.errors import DeviceError
from deltaloom.plan.inputs import OUTPUTS, PAGE_TOKENS, RANK_STEP, ROWS
from deltaloom.plan.kernels import KV_BLOCK
from deltaloom.plan.plan import Plan, Step

THREADS = 64  # Of a workgroup whose threads share nothing.
STATE_SHARE = 64  # Floats of a delta state in each thread's registers.
_CAPACITIES = {"rows", "routes", "outputs", "sequences", "slots", "pages", "sequence_pages", "stashes", "kept"}


class Batch(NamedTuple):
    """All of a run that decides its dispatches."""

    rows: int
    outputs: int
    sequences: int
    splits: int  # Of attention, that the longest sequence reaches.
    tentative: bool


Grid = Callable[[Batch], tuple[int, ...]]


@dataclass(frozen=True)
class Launch:
    """One dispatch. Its ports are those of its step, and the `scratch` ones, which have that many bytes at the most.

    `renamed` gives a port of the shader another one's memory. A product has a launch for each tile, whose grid
    is empty unless the batch takes that tile.
    """

    shader: str
    settings: Mapping[str, Any]
    grid: Grid
    scratch: Mapping[str, int] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)


class Part(NamedTuple):
    """One matrix of a product: how many columns it gives, of how many in its y."""

    first_tile: int
    width: int
    stride: int


def launches(plan: Plan, step: Step, tuning: Tuning) -> list[Launch]:
    how = _Step(plan, step, tuning)
    match step.kernel.name:
        case "embed":
            return [how.embed()]
        case "products":
            return how.products(sum(port.startswith("y") for port in step.bindings))
        case "listed_matmul":
            listed = how.products(1, {"weight0": "weight", "y0": "y"})
            return [how.elements("minus_infinity"), *listed]
        case "lora_down":
            return [how.launch("lora_down", how.each(how.n["low_width"] // RANK_STEP), threads=THREADS)]
        case "route":
            return how.route()
        case "mix_experts":
            return [replace(how.elements("mix_experts"), renamed={"other": "shared"})]  # WGSL reserves that word.
        case "rms_norm" | "l2_norm":
            return [how.launch("norm", how.each(how.n["groups"]), threads=_threads_for(how.n["dim"]))]
        case "rotate":
            rotate = how.heads(heads=how.n["groups"], kv_heads=0)
            return [replace(rotate, renamed={"q": "x", "q_norm": "norm", "queries": "y"})]
        case "attention":
            return how.attention()
        case "causal_conv" | "delay":
            return [window_launch(how.settings)]
        case "delta_rule":
            return delta_launches(how.settings, how.n["rows"])
        case "gated_delta_net":
            return how.gated_delta_net()
        case "sample":
            return [how.sample()]
    return [how.elements(step.kernel.name)]


def window_launch(n: Mapping[str, Any]) -> Launch:
    settings = {"taps": 0, "time_stride": n["channels"], "channel_stride": 1, "threads": THREADS, **n}
    return Launch("window", settings, lambda batch: (_over(n["channels"], THREADS), batch.sequences))


def delta_launches(n: Mapping[str, Any], rows: int) -> list[Launch]:
    key_dim, value_dim, keys = n["key_dim"], n["value_dim"], n["key_heads"] * n["key_dim"]
    _require("key dimension", key_dim, 1)
    _require("value dimension", value_dim, 4)
    threads = _threads_for(max(key_dim, value_dim, key_dim * value_dim // STATE_SHARE))
    places = {"key_period": keys, "value_period": n["value_heads"] * value_dim, "k_offset": 0, "v_offset": 0}
    settings = {**places, **n, "threads": threads, "band": _over(key_dim, threads // (value_dim // 4))}
    scratch = {"used_keys": 4 * rows * keys} if n["stash_rows"] else {}
    rule = Launch("delta", settings, lambda batch: (n["value_heads"], batch.sequences), scratch)
    log = Launch("log_keys", settings, lambda batch: (_over(keys, threads), batch.sequences * batch.tentative), scratch)
    return [rule, log] if scratch else [rule]


class _Step:
    def __init__(self, plan: Plan, step: Step, tuning: Tuning) -> None:
        self.plan, self.step, self.tuning = plan, step, tuning
        self.n = plan.variables(step)
        shape = {name: size for name, size in self.n.items() if name not in _CAPACITIES}
        self.settings: dict[str, Any] = {"stash_rows": 0, **shape, **step.params}
        _, result = step.writes[-1]
        height = plan.buffers[result].shape[0]
        self.height = height if height.name in (ROWS.name, OUTPUTS.name) else ROWS  # A state's height is no batch's.
        self.count = self.height.name

    def rows(self, batch: Batch) -> int:
        """Of the result, which may have one for each route."""
        count: int = getattr(batch, self.count)
        return count * self.height.times

    def launch(self, shader: str, grid: Grid, **settings: Any) -> Launch:
        return Launch(shader, self.settings | settings, grid)

    def each(self, groups: int) -> Grid:
        """That many workgroups for each row."""
        return lambda batch: (groups, self.rows(batch))

    def elements(self, kernel: str) -> Launch:
        columns = self.plan.buffers[self.step.bindings["y"]].shape[1].size(self.plan.sizes)
        grid = self.each(_over(columns, THREADS))
        return self.launch("elements", grid, kernel=kernel, columns=columns, threads=THREADS)

    def matrices(self, ports: Mapping[str, str]) -> dict[str, Any]:
        """The settings of `spans.wgsl`, given the step's port for each of the shader's."""
        layouts = tuple(
            (name, Panels(self.plan.buffers[self.step.bindings[port]].dtype)) for name, port in ports.items()
        )
        _, first = layouts[0]
        return {"matrices": layouts, "quantised": first.quantised, "span": first.span}

    def embed(self) -> Launch:
        settings, depth = self.matrices({"table": "table"}), self.n["width"]
        grid = self.each(_over(depth, settings["span"] * THREADS))
        return self.launch("embed", grid, **settings, depth=depth, threads=THREADS)

    def products(self, count: int, renamed: Mapping[str, str] | None = None) -> list[Launch]:
        gated, renamed = "gate" in self.step.bindings, renamed or {}
        ports = [*(f"weight{part}" for part in range(count)), *["gate"] * gated]
        common = self.matrices({port: renamed.get(port, port) for port in ports})
        common |= {"gated": gated, "slices": self.tuning.slices, "count": f"counts.{self.count}"}
        strides = [self.n["width"]] if renamed else [self.n[f"width{part}"] for part in range(count)]
        widths = [self.n["listed"]] if renamed else strides

        def with_tile(tile: Tile) -> Launch:
            panels = max(tile.panels // (1 + gated), 1)
            *firsts, tiles = accumulate((_over(width, panels * PANEL) for width in widths), initial=0)

            def grid(batch: Batch) -> tuple[int, ...]:
                rows = self.rows(batch)
                if experts := self.n.get("experts"):  # Most experts have under twice the mean of the routes.
                    return rows * (self.tuning.tile(_over(2 * rows, experts)) == tile), tiles
                return _over(rows, tile.rows) * (self.tuning.tile(rows) == tile), tiles

            sizes = {"tile_rows": tile.rows, "output_panels": panels, "tile_panels": panels * (1 + gated)}
            parts = tuple(map(Part, firsts, widths, strides))
            return replace(self.launch("product", grid, **common, **sizes, parts=parts), renamed=renamed)

        return [with_tile(tile) for tile in self.tuning.tiles]

    def route(self) -> list[Launch]:
        across, scratch = _over(self.n["experts"], THREADS), {"choices": 4 * self.height.size(self.plan.sizes)}
        grids: tuple[Grid, Grid] = (
            lambda batch: (across, getattr(batch, self.count)),
            lambda batch: (_over(self.rows(batch), THREADS),),
        )
        settings = self.settings | {"threads": THREADS, "count": f"counts.{self.count}"}
        return [Launch("route", settings | {"sorting": stage}, grid, scratch) for stage, grid in enumerate(grids)]

    def heads(self, heads: int, kv_heads: int) -> Launch:
        _require("head dimension", self.n["dim"], KV_BLOCK if kv_heads else 1)
        grid = self.each(heads + 2 * kv_heads)
        return self.launch("heads", grid, heads=heads, kv_heads=kv_heads, threads=_threads_for(self.n["dim"]))

    def attention(self) -> list[Launch]:
        heads, kv_heads, dim, splits = self.n.get("heads", 0), self.n["kv_heads"], self.n["dim"], self.tuning.splits
        store = self.heads(heads, kv_heads)
        if not heads:
            return [store]
        teams, all_heads = kv_heads * _over(heads // kv_heads, 4), self.n["rows"] * heads
        settings = {"splits": splits, "threads": PAGE_TOKENS, "scale": dim**-0.5}
        shared = settings | {"sharers": self.tuning.sharers, "threads": PAGE_TOKENS * self.tuning.sharers}
        attend = self.launch("attend", lambda batch: (batch.rows, teams, batch.splits), **shared)
        merge = self.launch("merge", self.each(_over(heads * dim, PAGE_TOKENS)), **settings)
        floats = {"queries": dim, "partials": splits * dim, "softmax": splits * 2}
        scratch = {name: 4 * all_heads * count for name, count in floats.items()}
        return [replace(launch, scratch=scratch) for launch in (store, attend, merge)]

    def gated_delta_net(self) -> list[Launch]:
        channels, keys = self.n["channels"], self.n["key_heads"] * self.n["key_dim"]
        places = {"key_period": channels, "value_period": channels, "k_offset": keys, "v_offset": 2 * keys}
        scratch = {"convolved": 4 * self.n["rows"] * channels}
        renamed = dict.fromkeys("qkv", "convolved") | {"log_decay": "decay"}
        rule, *log = delta_launches(self.settings | places, self.n["rows"])
        conv = replace(window_launch(self.settings), scratch=scratch, renamed={"y": "convolved"})
        return [conv, replace(rule, scratch={**rule.scratch, **scratch}, renamed=renamed), *log]

    def sample(self) -> Launch:
        outputs, vocab = self.n["outputs"], self.n["vocab"]
        threads = _threads_for(_over(vocab, 16), self.tuning.sampler_threads)
        launch = self.launch("sample", lambda batch: (batch.outputs,), threads=threads)
        return replace(launch, scratch={"candidates": 8 * outputs * vocab, "token_logits": 4 * outputs})


def _over(count: int, each: int) -> int:
    return -(-count // each)


def _threads_for(items: int, most: int = MOST_THREADS) -> int:
    return min(32 * _over(items, 32), most)


def _require(what: str, size: int, multiple: int) -> None:
    if size % multiple or size > MOST_THREADS:
        wanted = f"a multiple of {multiple} " * (multiple > 1)
        raise DeviceError(f"the GPU back end needs a {what} that is {wanted}up to {MOST_THREADS}, not {size}")
