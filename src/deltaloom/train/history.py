"""What a run has done so far."""

from dataclasses import dataclass, field


@dataclass
class History:
    """Losses are in nats, and are means over scored tokens. A resumed run has those from before it, too."""

    steps: int  # How many the whole run has.
    losses: list[float] = field(default_factory=list)  # One for each step that is done, from before its update.
    held_out_losses: dict[int, float] = field(default_factory=dict)  # By the number of steps that were done.
    tokens: int = 0  # Of those steps, scored or not.
    seconds: float = 0.0  # Of those steps, without loading, saving and measuring held-out loss.
    finished: bool = False

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0
