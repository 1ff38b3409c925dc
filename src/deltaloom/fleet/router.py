"""The placement, as Ray Serve's request router. It runs in the front's process, and so shares its tickets."""

from typing import Any

from ray.serve.request_router import RequestRouter

from deltaloom.fleet.placement import Placement, Ticket

TRIES = 4  # Ray asks a replica that it has not heard from lately, and waits 0.1 s, then twice as long each time.


class ConversationRouter(RequestRouter):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement = Placement()

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        """Ranks of replicas, which Ray tries in order."""
        pending_request.routing_context.should_backoff = True
        if not (ticket := _ticket(pending_request)):
            return [candidate_replicas]
        slots = {replica.replica_id: replica.replica_metadata["slots"] for replica in candidate_replicas}
        chosen = self.curr_replicas[self._placement.choose(ticket, slots)]
        return [*[[chosen]] * TRIES, candidate_replicas]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        if ticket := _ticket(pending_request):
            self._placement.record(ticket, replica_id)


def _ticket(request: Any) -> Ticket | None:
    return next((argument for argument in request.args if isinstance(argument, Ticket)), None)
