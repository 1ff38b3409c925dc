"""The loop that every thread of the team runs.

The ticket is one word: an entry of the tape, its split, and how many of its items are unclaimed. A thread claims a
share of them, and whoever finishes a stage's last item opens the next stage. Nobody waits for a thread, only for items,
so a thread that the system has set aside between claims holds nobody up.

A thread that has a log marks in it each change in what it does. Without one, that costs a branch.
"""

from deltaloom.backends.cpu.tiling import (
    ARGUMENTS,
    ASLEEP,
    CLOSED,
    ITEMS,
    KERNEL,
    LOCK,
    MARKS,
    MOST_MARKS,
    PENDING,
    SLEEPERS,
    SPLIT,
    STAGE_END,
    STAGE_ITEMS,
    TAPE,
    TAPE_WORDS,
    TICKET,
)
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.threads import (
    SPINS,
    acquire,
    address_of,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    call_kernel,
    flush_denormals,
    relax,
    release,
    set_float_mode,
    stamp,
    view_at,
)
from deltaloom.backends.cpu.vector.values import I64, View
from deltaloom.backends.cpu.vector.views import Bytes, Longs, Longs2, rows_of
from deltaloom.backends.timeline import CLAIMING, PYTHON, WAITING

UNCLAIMED = 2**30 - 1
FINISHED = -(2**32)  # The ticket between runs.


@routine
def work(
    _: None, start: int, stop: int, scratch: Bytes, control: Longs, members: Longs2, tape: Longs2, log: Longs2
) -> None:
    """Works as member `start` of `stop`. Member 0 brings the tape, and leaves at its end; the others stay."""
    mode, leader, member = flush_denormals(), start == 0, members[start]
    _mark(member, log, CLAIMING)
    if leader:
        control[TAPE] = address_of(tape)
        _open(control, members, stop, tape, 0)
    while True:
        ticket = atomic_load(control, TICKET)
        if ticket & UNCLAIMED:
            _claim(control, members, stop, ticket, scratch, member, log)
        elif ticket == FINISHED if leader else atomic_load(control, CLOSED) != 0:
            break
        else:
            _mark(member, log, WAITING)
            _wait(control, member, ticket)
            _mark(member, log, CLAIMING)
    _mark(member, log, PYTHON)
    set_float_mode(mode)


@routine
def dismiss(_: None, stop: int, control: Longs, members: Longs2) -> None:
    atomic_swap(control, CLOSED, 1)
    _wake(control, members, stop)


@routine
def _claim(control: View, members: View, threads: int, ticket: int, scratch: View, member: View, log: View) -> None:
    index, split, unclaimed = ticket >> 32, ticket >> 30 & 3, ticket & UNCLAIMED
    # Large shares first keep each thread's reads in long runs, and small ones last keep the threads level.
    share = max(1, unclaimed // (split * threads)) if split else 1
    if not atomic_replace(control, TICKET, ticket, ticket - share):
        return
    tape = rows_of(view_at(control[TAPE], I64), TAPE_WORDS)  # Safe to read only now that the run cannot end.
    entry = tape[index]
    if share == unclaimed and index + 1 < entry[STAGE_END]:
        _offer(control, members, threads, tape, index + 1)
    first = entry[ITEMS] - unclaimed
    _mark(member, log, index)
    call_kernel(entry[KERNEL], entry[ARGUMENTS], first, first + share, address_of(scratch))
    _mark(member, log, CLAIMING)
    if atomic_add(control, PENDING, -share) == 0:
        _open(control, members, threads, tape, entry[STAGE_END])


@routine
def _open(control: View, members: View, threads: int, tape: View, index: int) -> None:
    control[PENDING] = tape[index, STAGE_ITEMS]
    _offer(control, members, threads, tape, index)


@routine
def _offer(control: View, members: View, threads: int, tape: View, index: int) -> None:
    """Puts an entry on the ticket. The tape ends in one with no items."""
    items = tape[index, ITEMS]
    atomic_swap(control, TICKET, index << 32 | tape[index, SPLIT] << 30 | items if items else FINISHED)
    _wake(control, members, threads if items > 1 else 1)


@routine
def _wake(control: View, members: View, count: int) -> None:
    if atomic_load(control, SLEEPERS):
        for member in range(count):
            if atomic_swap(members[member], ASLEEP, 0):
                release(members[member, LOCK])


@routine
def _wait(control: View, member: View, ticket: int) -> None:
    """Spins, then sleeps, until the ticket may have changed."""
    for _ in range(SPINS):
        if atomic_load(control, TICKET) != ticket:
            return
        relax()
    atomic_add(control, SLEEPERS, 1)
    atomic_swap(member, ASLEEP, 1)
    idle = atomic_load(control, TICKET) == ticket and not atomic_load(control, CLOSED)
    if idle or not atomic_swap(member, ASLEEP, 0):  # Whoever cleared the flag has released the lock, or is about to.
        acquire(member[LOCK])
    atomic_add(control, SLEEPERS, -1)


@routine
def _mark(member: View, log: View, doing: int) -> None:
    if member[MARKS] < member[MOST_MARKS]:
        mark = log[member[MARKS]]
        mark[0] = doing
        stamp(mark + 1)
        member[MARKS] += 1
