"""Replaces groups of steps by others: how a back end fuses, and how adapters and a loss are added."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from deltaloom.plan.buffers import Buffer, Role
from deltaloom.plan.contract import Access, KernelSpec
from deltaloom.plan.plan import Plan, Step

_TRANSIENT = Role.ACTIVATION, Role.GRADIENT


class Graph:
    """A plan as data flow, for a rule to look back along from one step."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.buffers = dict(plan.buffers)
        self.writers = {name: step for step in plan.steps for _, name in step.writes}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in plan.steps:
            for _, name in step.reads:
                self.readers[name].append(step)

    def source(self, step: Step | None, port: str, kernel: KernelSpec, readers: int | None = 1) -> Step | None:
        """The step that writes the activation at `port`, if it runs `kernel`. No step has no source, so lookups chain.

        The activation must have that many `readers`, unless None, so that taking its step in leaves no copy behind.
        """
        if not step or self.buffers[name := step.bindings[port]].role not in _TRANSIENT:
            return None
        writer = self.writers[name]
        return writer if writer.kernel is kernel and readers in (None, len(self.readers[name])) else None

    def declare(self, buffer: Buffer) -> str:
        self.buffers[buffer.name] = buffer
        return buffer.name


# Gives the steps to run in place of one, or None to keep it. They may read past the steps that fed it.
Rule = Callable[[Graph, Step], Sequence[Step] | None]


def rewrite(plan: Plan, rule: Rule) -> Plan:
    """Applies a rule to each step, then drops the steps whose activations nothing reads any more."""
    graph = Graph(plan)
    replaced = ([step] if (new := rule(graph, step)) is None else new for step in plan.steps)
    steps = _needed(chain.from_iterable(replaced), graph.buffers)
    bound = {name for step in steps for name in step.bindings.values()}
    buffers = {name: b for name, b in graph.buffers.items() if name in bound or b.role in (Role.INPUT, Role.WEIGHT)}
    return Plan(plan.sizes, buffers, tuple(steps), plan.conditions, checked=set(plan.steps))


def _needed(steps: Iterable[Step], buffers: Mapping[str, Buffer]) -> list[Step]:
    wanted: set[str] = set()
    kept = []
    for step in reversed(list(steps)):
        results = [name for port, name in step.writes if port.access is Access.WRITE and not port.state]
        if not results or any(name in wanted or buffers[name].role not in _TRANSIENT for name in results):
            wanted.update([name for _, name in step.reads])
            kept.append(step)
    return kept[::-1]
