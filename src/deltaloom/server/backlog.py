"""What the requests in flight hold, so that the queue stays inside the announced memory."""

from dataclasses import dataclass

from deltaloom.server.failures import ApiError

MOST_CHOICES = 256  # Running or waiting.

# What is counted for each thing that a request holds.
CHOICE_BYTES = 32 << 10  # With its connection.
TOKEN_BYTES = 48
PIECE_BYTES = 512
MATCHED_TOKEN_BYTES = 300  # What a grammar remembers of each token of its answer.
LOGPROB_BYTES = 256  # Of a token or of one of its alternatives, with its JSON.


@dataclass
class Backlog:
    """The totals of all holds. Only the event loop's thread uses it."""

    most_bytes: int
    held_bytes: int = 0
    choices: int = 0

    @property
    def overfull(self) -> bool:
        return self.held_bytes > self.most_bytes or self.choices > MOST_CHOICES


@dataclass
class Hold:
    """One request's part of the backlog."""

    backlog: Backlog
    held_bytes: int = 0
    choices: int = 0

    def take(self, nbytes: int, choices: int = 0) -> None:
        """Raises if there is no room. The hold must be released either way."""
        self.add(nbytes, choices)
        if self.held_bytes > self.backlog.most_bytes:
            raise ApiError(
                400,
                f"the request's tokens, logprobs and grammars take more than the queue's {self.backlog.most_bytes} "
                "bytes; ask for fewer at a time",
            )
        if self.backlog.overfull:
            raise ApiError(429, "the queue is full; try again shortly", "queue_full")

    def add(self, nbytes: int, choices: int = 0) -> None:
        """Counts what is held already or, with negative numbers, no longer."""
        for tally in self, self.backlog:
            tally.held_bytes += nbytes
            tally.choices += choices

    def release(self) -> None:
        self.add(-self.held_bytes, -self.choices)
