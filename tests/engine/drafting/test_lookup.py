import random
import sys
from array import array

from deltaloom.engine.drafting.lookup import LONGEST_MATCH, Copy, look_up


def test_the_copy_follows_the_longest_match_and_the_latest_of_those():
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(rng.choice([1, 2, 5, 30])), k=rng.randint(1, 60))
        matches = [
            (length, end)
            for end in range(1, len(tokens))
            for length in range(1, min(end, LONGEST_MATCH) + 1)
            if tokens[end - length : end] == tokens[-length:]
        ]
        expected = Copy(max(matches)[0], [tokens[max(matches)[1]]]) if matches else None
        assert look_up(array("i", tokens), 1) == expected


def test_a_loop_goes_on_past_the_end():
    assert look_up(array("i", [9, 1, 2, 1, 2]), 5) == Copy(2, [1, 2, 1, 2, 1])


def test_the_sequence_can_grow_though_a_profiler_holds_what_the_scan_made():
    tokens, held = array("i", [1, 2, 1]), []
    sys.setprofile(lambda frame, *_: held.extend(frame.f_locals.values()))
    try:
        look_up(tokens, 1)
    finally:
        sys.setprofile(None)
    tokens.append(2)
    assert held and look_up(tokens, 1) == Copy(2, [1])
