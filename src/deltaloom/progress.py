"""How slow work tells of itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # What is being done, and how much of how much is finished.


def silent(task: str, done: int, total: int) -> None:
    """The progress report that shows nothing."""
