"""Turns the templates in `wgsl/` into pipelines, and binds them to memory.

A template is WGSL with Jinja's statements on lines that start with `#`. `read(port, type)` declares `port(index)`,
and `write` also `set_port(index, value)`. Both hide the shards of a large buffer, and do nothing for a port that is
not bound. A numeric setting becomes a WGSL constant, under its name in capitals.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from deltaloom.backends.vulkan.device import Block, Dispatch, Gpu, Range
from deltaloom.backends.vulkan.panels import PANEL
from deltaloom.backends.vulkan.spans import span_reader
from deltaloom.errors import DeviceError
from deltaloom.plan import inputs, kernels

FOLDER = Path(__file__).parent
_TYPE_SOURCES = [FOLDER.parents[1] / "formats" / name for name in ("dtypes.py", "block_layout.py")]

# All that a shader is told at run time, as the uniform `counts`: so one pipeline serves every batch and capacity.
COUNTS = "rows", "outputs", "sequence_pages", "run"

_TEMPLATES = Environment(loader=FileSystemLoader(FOLDER / "wgsl"), line_statement_prefix="#", undefined=StrictUndefined)
_TEMPLATES.globals["span_reader"] = span_reader
_CONSTANTS = {"PANEL": PANEL, "ROUTE_COLUMNS": kernels.PLACE + 1, **vars(inputs), **vars(kernels)}
_BYTES = {"f32": 4, "u32": 4, "vec2f": 8, "vec2u": 8, "vec4f": 16, "vec4u": 16}


@dataclass(frozen=True)
class Kernel:
    """A pipeline with its memory."""

    pipeline: Any
    bindings: Any

    def over(self, *grid: int) -> Dispatch:
        return Dispatch(self.pipeline, self.bindings, grid)


def bind(gpu: Gpu, template: str, settings: Mapping[str, Any], ports: Mapping[str, Block], counts: Range) -> Kernel:
    splits = tuple((port, len(block.shards), block.stride) for port, block in ports.items())
    source, declared = _render(template, tuple({**settings, "subgroups": gpu.tuning.subgroups}.items()), splits)
    kinds = tuple(kind for port, kind in declared for _ in ports[port].shards)
    if len(kinds) > gpu.most_bindings:
        raise DeviceError(f"the GPU {gpu.name} cannot bind so much memory at once; try a smaller --context")
    ranges = counts, *(shard for port, _ in declared for shard in ports[port].shards)
    entries = [{"binding": index, "resource": place._asdict()} for index, place in enumerate(ranges)]
    with gpu.working():
        pipeline, layout = _compile(gpu, template, source, ("uniform", *kinds))
        return Kernel(pipeline, gpu.device.create_bind_group(layout=layout, entries=entries))


@cache
def source_hash() -> str:
    files = sorted([*FOLDER.glob("*.py"), *FOLDER.glob("wgsl/*.wgsl"), *_TYPE_SOURCES])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@lru_cache(256)  # Layers repeat.
def _render(
    template: str, settings: tuple[tuple[str, Any], ...], splits: tuple[tuple[str, int, int], ...]
) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The source, and the ports that it declares, in order and each with its kind of binding.

    `splits` has each bound port, with the number and the stride of its shards.
    """
    ports = {port: split for port, *split in splits}
    declared: list[tuple[str, str]] = []

    def declare(port: str, element: str, *, writable: bool) -> str:
        if port not in ports:
            return ""
        first = 1 + sum(ports[earlier][0] for earlier, _ in declared)
        declared.append((port, "storage" if writable else "read-only-storage"))
        shards, shard_bytes = ports[port]
        return _accessors(port, element, first, shards, shard_bytes // _BYTES[element], writable=writable)

    helpers = {"ports": ports, "read": partial(declare, writable=False), "write": partial(declare, writable=True)}
    body = "\n".join(
        _TEMPLATES.get_template(f"{name}.wgsl").render(dict(settings), **helpers) for name in ("maths", template)
    )
    body = re.sub(r"//.*", "", body)
    values = _CONSTANTS | {name.upper(): value for name, value in settings}
    names = sorted(set(re.findall(r"\b[A-Z][A-Z0-9_]*\b", body)) - set(re.findall(r"const (\w+)", body)))
    header = [
        f"struct Counts {{ {', '.join(f'{name}: u32' for name in COUNTS)} }}",
        "@group(0) @binding(0) var<uniform> counts: Counts;",
        *(f"const {name} = {values[name]}{'f' if isinstance(values[name], float) else 'u'};" for name in names),
    ]
    return "\n".join([*header, body]), tuple(declared)


def _accessors(port: str, element: str, first: int, shards: int, length: int, *, writable: bool) -> str:
    """`length` is the elements in each shard, where there are several."""

    def in_its_shard(statement: str) -> str:
        if shards == 1:
            return statement.format(f"{port}_0[at]")
        cases = [f"case {shard}u" for shard in range(shards - 1)] + ["default"]
        arms = (
            f"{case} {{ {statement.format(f'{port}_{shard}[at % {length}u]')} }}" for shard, case in enumerate(cases)
        )
        return f"switch at / {length}u {{ {' '.join(arms)} }}"

    space = f"var<storage, {'read_write' if writable else 'read'}>"
    lines = [
        f"@group(0) @binding({first + shard}) {space} {port}_{shard}: array<{element}>;" for shard in range(shards)
    ]
    lines.append(f"fn {port}(at: u32) -> {element} {{ {in_its_shard('return {};')} }}")
    lines += [f"fn set_{port}(at: u32, value: {element}) {{ {in_its_shard('{} = value;')} }}"] * writable
    return "\n".join(lines)


@lru_cache(1024)
def _compile(gpu: Gpu, label: str, source: str, kinds: tuple[str, ...]) -> tuple[Any, Any]:
    entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}} for at, kind in enumerate(kinds)]
    layout = gpu.device.create_bind_group_layout(entries=entries)
    stage = {"module": gpu.device.create_shader_module(code=source), "entry_point": "main"}
    layouts = gpu.device.create_pipeline_layout(bind_group_layouts=[layout])
    return gpu.device.create_compute_pipeline(label=label, layout=layouts, compute=stage), layout
