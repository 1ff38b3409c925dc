"""Which replica a request should go to. It knows nothing of Ray."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

MOST_REMEMBERED = 200_000  # Requests, at about 150 bytes each.


@dataclass(eq=False)
class Ticket:
    """A request, with the `marks` of its conversation. It counts as load until the front closes it."""

    marks: Sequence[int] = ()
    closed: bool = False


class Placement:
    """Remembers where each request went, by its last mark.

    A later turn has that mark among its own. A conversation that shares only a system prompt does not.
    """

    def __init__(self) -> None:
        self._homes: OrderedDict[int, Hashable] = OrderedDict()
        self._open: dict[Ticket, Hashable] = {}
        self._begun: dict[Hashable, int] = {}  # When each replica last got a new conversation.
        self._clock = 0

    def choose(self, ticket: Ticket, slots: Mapping[Hashable, int]) -> Hashable:
        """One of the replicas in `slots`. The request counts there at once, so that a burst spreads."""
        self._open = {other: at for other, at in self._open.items() if not (other.closed or other is ticket)}
        load = Counter(self._open.values())
        idlest = min(slots, key=lambda replica: (load[replica] / slots[replica], self._begun.get(replica, 0)))
        home = next((at for mark in reversed(ticket.marks) if (at := self._homes.get(mark)) in slots), None)
        # Moving costs a prefill or a restore. That pays only if it saves waiting for a round of the slots.
        stays = home is not None and load[home] // slots[home] <= load[idlest] // slots[idlest]
        if not stays and ticket.marks:  # Polls take no turn, or they could send every conversation one way.
            self._clock += 1
            self._begun = {at: when for at, when in self._begun.items() if at in slots} | {idlest: self._clock}
        self.record(ticket, chosen := home if stays else idlest)
        return chosen

    def record(self, ticket: Ticket, replica: Hashable) -> None:
        self._open[ticket] = replica
        if ticket.marks:
            self._homes[ticket.marks[-1]] = replica
            self._homes.move_to_end(ticket.marks[-1])
            if len(self._homes) > MOST_REMEMBERED:
                self._homes.popitem(last=False)
