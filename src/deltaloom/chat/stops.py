"""Finds markers in text that arrives in pieces."""

from collections.abc import Iterable, Sequence

from deltaloom.errors import RequestError

MOST_STOPS = 256  # Each is looked for between steps, which holds up every request.


class StopStrings:
    """Passes text on up to the first stop string, and holds back only what may still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        if len(stops) > MOST_STOPS:
            raise RequestError(f"there are {len(stops)} stop strings, and the limit is {MOST_STOPS}")
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        if self.found:
            return ""
        text = self._held + text
        # The one that ends first wins, since it would have been seen first had the text come a character at a time.
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            (_, start, self.found), self._held = min(found), ""
            return text[:start]
        safe = partial_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_start(text: str, markers: Iterable[str]) -> int:
    """Where the longest tail of `text` that begins one of the markers starts, or len(text) if there is none."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker), 0), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
