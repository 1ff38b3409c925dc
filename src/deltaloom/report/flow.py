"""Lays one layer's steps out as a diagram, from top to bottom.

A step lies one rank below its latest input. Its result keeps the step's column until its last reader, so an edge runs
straight down a column that no node has, and bends only to enter the reader.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Extent
from deltaloom.plan.kernels import DELTA_RULE
from deltaloom.plan.plan import Plan, Step
from deltaloom.report.steps import buffer_text
from deltaloom.report.work import kind_of

WIDTH, HEIGHT = 104, 32  # Of a node.
ACROSS, DOWN = 112, 50  # From one to the next.


@dataclass(eq=False)
class Node:
    name: str
    detail: str
    kind: str
    tooltip: str
    inputs: list["Node"] = field(default_factory=list)
    rank: int = 0
    last_read: int = 0
    column: int = 0

    @property
    def x(self) -> int:
        return self.column * ACROSS

    @property
    def y(self) -> int:
        return self.rank * DOWN


@dataclass(frozen=True)
class Flow:
    title: str
    layers: list[int]  # All of this kind. The first is drawn.
    nodes: Sequence[Node]

    @property
    def size(self) -> tuple[int, int]:
        return max(node.x for node in self.nodes) + WIDTH, max(node.y for node in self.nodes) + HEIGHT

    def edges(self) -> Iterator[str]:
        """SVG paths."""
        for node in self.nodes:
            for source in node.inputs:
                start, end = source.x + WIDTH // 2, node.x + WIDTH // 2
                bend, middle = node.y - DOWN + HEIGHT, node.y - (DOWN - HEIGHT) // 2
                yield f"M{start} {source.y + HEIGHT}V{bend}C{start} {middle} {end} {middle} {end} {node.y}"


def flows(plan: Plan) -> list[Flow]:
    """One for each kind of layer in an unfused plan."""
    found: dict[str, Flow] = {}
    for layer, group in groupby(plan.steps, lambda step: step.layer):
        steps = list(group)
        if layer is not None and steps[0].condition != "mtp":
            title = "Gated DeltaNet" if any(step.kernel is DELTA_RULE for step in steps) else "Attention"
            if title not in found:
                found[title] = Flow(title, [], _nodes(plan, steps))
            found[title].layers.append(layer)
    return list(found.values())


def _nodes(plan: Plan, steps: Sequence[Step]) -> list[Node]:
    nodes: dict[str, Node] = {}  # By the buffer that each one writes.
    for step in steps:
        node = _node(plan, step)
        flowing = {name: port.name for port, name in step.reads if plan.buffers[name].role is Role.ACTIVATION}
        node.rank = 1 + max((nodes[name].rank for name in flowing if name in nodes), default=0)
        for name, port in flowing.items():
            if name not in nodes:
                label, shape = "angles" if port == "angles" else "hidden", buffer_text(plan, plan.buffers[name])
                nodes[name] = Node(label, shape, "input", name, rank=node.rank - 1)
            nodes[name].last_read = max(nodes[name].last_read, node.rank)
            node.inputs.append(nodes[name])
        nodes[step.bindings["y"]] = node
    _place(list(nodes.values()))
    return list(nodes.values())


def _node(plan: Plan, step: Step) -> Node:
    buffers = [plan.buffers[name] for _, name in step.bound()]
    named = [buffer for role in (Role.STATE, Role.WEIGHT) for buffer in buffers if buffer.role is role]
    short = named[0].name.rpartition(".")[2].removesuffix("_layernorm") if named else ""
    matrix, kernel = len(step.kernel.dtypes) > 1, step.kernel.name.replace("expert_matmul", "experts")  # To fit.
    name, detail = (short, f"{kernel} {plan.dtype(step)}") if matrix else (kernel, short)
    ports = (f"{port.name}: {name} {buffer_text(plan, plan.buffers[name])}" for port, name in step.bound())
    return Node(name, detail, kind_of(plan.step_cost(step, Extent(1, 1, 1, 1, 1))), "\n".join(ports))


def _place(nodes: Sequence[Node]) -> None:
    """A node goes on in the leftmost lane that ends in it, or else opens one beside its input's and its siblings'.

    Each lane then lies just right of those that come before it and are there at the same time.
    """
    lanes: list[list[Node]] = []
    for node in sorted(nodes, key=lambda node: node.rank):
        if ending := [lane for lane in lanes if lane[-1] in node.inputs and lane[-1].last_read == node.rank]:
            ending[0].append(node)
        else:
            source = node.inputs[:1]
            kin = [at for at, lane in enumerate(lanes) if any(source in ([n], n.inputs[:1]) for n in lane)]
            lanes.insert(kin[-1] + 1 if source else len(lanes), [node])
    taken: Counter[int] = Counter()  # Columns, at each rank.
    for lane in lanes:
        ranks = range(lane[0].rank, max(lane[-1].last_read, lane[-1].rank + 1))
        column = max(taken[rank] for rank in ranks)
        taken |= Counter(dict.fromkeys(ranks, column + 1))
        for node in lane:
            node.column = column
