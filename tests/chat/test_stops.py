import random

from deltaloom.chat.stops import StopStrings


def test_only_what_may_still_match_is_held_back():
    stops = StopStrings(["abc"])
    assert [stops.feed(text) for text in ("xa", "b", "a", "x", "ab")] == ["x", "", "ab", "ax", ""]
    assert (stops.flush(), stops.found) == ("ab", None)


def test_any_split_ends_before_the_stop_that_completes_first():
    rng = random.Random(0)
    for _ in range(2000):
        text, *strings = ("".join(rng.choices("ab", k=k)) for k in (12, rng.randint(1, 5), rng.randint(2, 6)))
        ends = ((end, end - len(stop)) for end in range(13) for stop in strings if text[:end].endswith(stop))
        end, start = min(ends, default=(0, len(text)))
        stops, size = StopStrings(strings), rng.randint(1, 12)
        passed = "".join(stops.feed(text[at : at + size]) for at in range(0, 12, size)) + stops.flush()
        assert (passed, stops.found) == (text[:start], text[start:end] or None)
