"""Charges each run of the plan to the requests in it, so that their shares sum exactly to what it cost."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from deltaloom.backends.step import Chunk
from deltaloom.plan.adapters import LORA_DOWN, LORA_UP, Ranks, with_adapters
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Phase
from deltaloom.plan.plan import Plan
from deltaloom.plan.tariff import Tariff


class Bill:
    """What one request has used at each tariff, and its shares of the weights. It is priced only when asked."""

    def __init__(self) -> None:
        self._uses: dict[Tariff, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        self._shared_bytes = 0

    def add(self, tariff: Tariff, chunk: Chunk, shared_bytes: int) -> None:
        rows, sequences, outputs, attended = use = self._uses[tariff]
        use[:] = rows + len(chunk.tokens), sequences + 1, outputs + len(chunk.draws), attended + chunk.attended
        self._shared_bytes += shared_bytes

    def cost(self) -> Cost:
        return sum((tariff.own(use) for tariff, use in self._uses.items()), Cost(memory_read_bytes=self._shared_bytes))


class Meter:
    """`plan` is the unfused one, without the `adapters`. A tariff is derived when it is first needed."""

    def __init__(self, plan: Plan, adapters: Sequence[Ranks] = ()) -> None:
        @cache
        def tariff(phase: Phase) -> Tariff:
            return Tariff(plan, (step for step in plan.steps if step.phase == phase))

        @cache
        def surcharge(number: int) -> Tariff:
            adapted = with_adapters(plan, [adapters[number - 1]])
            return Tariff(adapted, (step for step in adapted.steps if step.kernel in (LORA_DOWN, LORA_UP)))

        self.tariff, self._surcharge = tariff, surcharge

    def charge(self, batch: Mapping[Bill, Chunk], phase: Phase = "model") -> None:
        _share(self.tariff(phase), batch)
        for number in {chunk.adapter for chunk in batch.values() if chunk.adapter}:
            _share(self._surcharge(number), {bill: chunk for bill, chunk in batch.items() if chunk.adapter == number})


def _share(tariff: Tariff, batch: Mapping[Bill, Chunk]) -> None:
    """Weights are shared by the rows that they multiply. Each takes its part of what is left, so no byte is lost."""
    rows = outputs = 0
    for chunk in batch.values():
        rows, outputs = rows + len(chunk.tokens), outputs + len(chunk.draws)
    for_rows, for_outputs = tariff.shared_bytes(rows, outputs)
    for bill, chunk in batch.items():
        own_rows, own_outputs = len(chunk.tokens), len(chunk.draws)
        by_rows, by_outputs = for_rows * own_rows // rows, own_outputs and for_outputs * own_outputs // outputs
        bill.add(tariff, chunk, by_rows + by_outputs)
        rows, outputs = rows - own_rows, outputs - own_outputs
        for_rows, for_outputs = for_rows - by_rows, for_outputs - by_outputs
