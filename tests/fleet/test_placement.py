from collections import Counter

import pytest

from deltaloom.fleet import placement as module
from deltaloom.fleet.marks import MOST_MARKS, marks_of
from deltaloom.fleet.placement import Placement, Ticket

SLOTS = {"a": 2, "b": 2, "c": 2}


def chat(*texts):
    return marks_of({"messages": [{"content": text} for text in ("The system prompt.", *texts)]})


def visit(placement, marks, slots=SLOTS):
    """A request that ends before the next."""
    chosen = placement.choose(ticket := Ticket(marks), slots)
    ticket.closed = True
    return chosen


def test_conversations_that_share_a_system_prompt_spread_whatever_is_polled_in_between():
    placement, homes = Placement(), Counter()
    for number in range(30):
        homes[visit(placement, chat(str(number)))] += 1
        visit(placement, []), visit(placement, [])
    assert homes == {"a": 10, "b": 10, "c": 10}


def test_later_turns_retries_and_edits_go_where_the_conversation_began():
    placement = Placement()
    homes = {opening: visit(placement, chat(opening)) for opening in "wxyz"}
    for rest in ["reply", "more"], ["reply", "more"], ["reply", "edited"], ["reply", "more", "reply", "last"]:
        assert {opening: visit(placement, chat(opening, *rest)) for opening in "zxwy"} == homes


def test_a_conversation_leaves_a_full_replica_for_a_free_slot_and_stays_where_it_went():
    placement, tickets = Placement(), [Ticket(chat("x")) for _ in range(5)]
    assert [placement.choose(ticket, SLOTS) for ticket in tickets] == list("aabbc")
    for ticket in tickets:
        ticket.closed = True
    assert visit(placement, chat("x", "reply", "more")) == "c"


def test_a_conversation_stays_when_every_replica_is_full():
    placement = Placement()
    homes = [placement.choose(Ticket(chat(str(number))), SLOTS) for number in range(6)]
    assert [placement.choose(Ticket(chat("4", "reply", more)), SLOTS) for more in "xy"] == [homes[4]] * 2


def test_a_conversation_whose_replica_is_gone_gets_another():
    placement = Placement()
    assert visit(placement, chat("x")) == "a"
    assert visit(placement, chat("x", "reply", "more"), {"b": 2}) == "b"
    assert visit(placement, chat("x", "reply", "more", "reply", "last")) == "b"


def test_the_oldest_conversations_are_forgotten(monkeypatch):
    monkeypatch.setattr(module, "MOST_REMEMBERED", 2)
    placement = Placement()
    assert [visit(placement, chat(opening)) for opening in "wxyzyx"] == list("abcacb")
    assert visit(placement, chat("w")) == "c"


def test_marks_ignore_what_clients_respell_but_not_the_adapter_or_the_system_prompt():
    plain = {"model": "m", "system": "Be brief.", "messages": [{"role": "user", "content": "Hi"}]}
    block = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    assert marks_of(plain | {"messages": [{"role": "user", "content": [block]}]}) == marks_of(plain)
    assert marks_of(plain | {"system": "x-anthropic-billing-header: 1f\nBe brief."}) == marks_of(plain)
    assert marks_of({"model": "m", "instructions": "Be brief.", "input": "Hi"}) == marks_of(plain)
    assert marks_of(plain | {"model": "n"}) != marks_of(plain) != marks_of(plain | {"system": "Be long."})


@pytest.mark.parametrize("prompt", ["Once upon a time. " * 2000, list(range(9000))], ids=["text", "tokens"])
def test_a_raw_prompt_is_known_again_when_it_has_grown(prompt):
    before, after = marks_of({"prompt": prompt[:-100]}), marks_of({"prompt": [prompt]})
    assert before[-1] in after[:-1] and len(after) == MOST_MARKS


@pytest.mark.parametrize("body", [None, [], {}, {"messages": 3}, {"input": [None, {"content": {}}]}, {"prompt": [{}]}])
def test_a_malformed_body_is_left_for_the_replica_to_refuse(body):
    assert visit(Placement(), marks_of(body)) == "a"
