"""What /metrics shows."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from deltaloom.llm import LLM
from deltaloom.machine import resident_memory
from deltaloom.server.backlog import Backlog
from deltaloom.server.visits import Visit

_WAITS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000
_STEPS = 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2
_TOKENS = {
    "prompt": "Tokens in prompts.",
    "cached": "Prompt tokens that came from the cache.",
    "completion": "Tokens generated.",
    "drafted": "Tokens drafted.",
    "accepted": "Drafted tokens that were accepted.",
}


class _Costs(Collector):
    """The engine's own totals, which also have the requests that failed or whose clients left."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, count in vars(self._llm.cost()).items():
            yield CounterMetricFamily(f"deltaloom_{name}", f"Counted from the plan: {name.replace('_', ' ')}.", count)


class Metrics:
    """A request is counted when it ends, so a token costs nothing here."""

    def __init__(self, llm: LLM, backlog: Backlog) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_Costs(llm))

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"deltaloom_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"deltaloom_{name}_seconds", about, buckets=buckets, registry=registry)

        def gauge(name: str, about: str, read: Callable[[], float]) -> None:
            Gauge(f"deltaloom_{name}", about, registry=registry).set_function(read)

        self._requests = counter("requests", "Requests that have ended.", "path", "status")
        self._tokens = {name: counter(f"{name}_tokens", about) for name, about in _TOKENS.items()}
        self._queue = histogram("queue", "The wait for a slot.", _WAITS)
        self._first_token = histogram("time_to_first_token", "From a request's arrival to its first token.", _WAITS)
        self._per_token = histogram("time_per_output_token", "A reply's mean time for each later token.", _STEPS)
        gauge("requests_running", "Sequences that have a slot.", lambda: llm.status().running)
        gauge("requests_waiting", "Sequences that wait for a slot.", lambda: llm.status().waiting)
        gauge("queue_bytes", "What the requests in flight hold.", lambda: backlog.held_bytes)
        gauge("queue_limit_bytes", "The most that they may hold.", lambda: backlog.most_bytes)
        gauge("kv_pages_used", "KV pages that sequences and the cache hold.", lambda: llm.status().pages_used)
        gauge("kv_pages", "All KV pages.", lambda: llm.status().pages)
        gauge("snapshots_used", "States in the prefix cache.", lambda: llm.status().snapshots_used)
        gauge("snapshots", "The most states that it keeps.", lambda: llm.status().snapshots)
        gauge("memory_resident_bytes", "What the process holds.", resident_memory)
        gauge("memory_announced_bytes", "The most that it will hold.", lambda: llm.memory_bytes)

    def record(self, path: str, visit: Visit) -> None:
        self._requests.labels(path, visit.status).inc()
        for reply in visit.replies:
            usage, timings = reply.usage, reply.timings
            for name, counter in self._tokens.items():
                counter.inc(getattr(usage, f"{name}_tokens"))
            self._queue.observe(timings.queue_seconds)
            if usage.completion_tokens:
                self._first_token.observe(visit.prepare_seconds + timings.queue_seconds + timings.prefill_seconds)
            if usage.completion_tokens > 1:
                self._per_token.observe(timings.decode_seconds / (usage.completion_tokens - 1))

    def text(self) -> bytes:
        return generate_latest(self._registry)
