"""The kernels with a boundary state, in NumPy. `_rows` carries the state for all of them."""

from collections.abc import Callable, Iterator

import numpy as np

from deltaloom.backends.reference.kernels import Floats, Ints, sigmoid
from deltaloom.plan.inputs import PENDING, STASH

Entry = tuple[int, int]  # A stash, and a row of it.


def causal_conv(
    x: Floats,
    weight: Floats,
    positions: Ints,
    spans: Ints,
    sequence_slots: Ints,
    carries: Ints,
    window: Floats,
    window_stash: Floats,
) -> Floats:
    y = np.empty_like(x)
    for row, inputs in _windows(x, positions, spans, sequence_slots, carries, window, window_stash):
        y[row] = np.sum(inputs * weight.T, axis=0)
    return y * sigmoid(y)


def delay(
    x: Floats, positions: Ints, spans: Ints, sequence_slots: Ints, carries: Ints, window: Floats, window_stash: Floats
) -> Floats:
    y = np.empty_like(x)
    for row, inputs in _windows(x, positions, spans, sequence_slots, carries, window, window_stash):
        y[row] = inputs[0]
    return y


def recall(
    guesses: Floats, guess_rows: Ints, sequence_slots: Ints, carries: Ints, window: Floats, window_stash: Floats
) -> Floats:
    def newest(slot: int, carry: Ints) -> Floats:
        return window_stash[carry[STASH], carry[PENDING] - 1] if carry[PENDING] else window[slot, -1]  # type: ignore[no-any-return]

    sources = zip(guess_rows, sequence_slots, carries, strict=True)
    return np.stack([guesses[guess] if guess >= 0 else newest(slot, carry) for guess, slot, carry in sources])


def delta_rule(
    q: Floats,
    k: Floats,
    v: Floats,
    log_decay: Floats,
    beta: Floats,
    positions: Ints,
    spans: Ints,
    sequence_slots: Ints,
    carries: Ints,
    state: Floats,
    decay_stash: Floats,
    key_stash: Floats,
    update_stash: Floats,
    tiled: int,
    key_heads: int,
) -> Floats:
    value_heads = state.shape[1]
    key_head = key_head_of(value_heads, key_heads, tiled)

    def per_head(row: Floats) -> Floats:
        return row.reshape(key_heads, -1)[key_head]

    def advance(memory: Floats, decay: Floats, key: Floats, update: Floats) -> None:
        memory *= decay[:, None, None]
        memory += per_head(key)[:, :, None] * update.reshape(value_heads, 1, -1)

    def replay(memory: Floats, entry: Entry) -> None:
        advance(memory, decay_stash[entry], key_stash[entry], update_stash[entry])

    y = np.empty_like(v)
    for row, memory, entry in _rows(state, positions, spans, sequence_slots, carries, replay):
        decay = np.exp(log_decay[row])
        recalled = decay[:, None] * np.einsum("hkv,hk->hv", memory, per_head(k[row]))
        update = (beta[row, :, None] * (v[row].reshape(value_heads, -1) - recalled)).ravel()
        advance(memory, decay, k[row], update)
        y[row] = np.einsum("hkv,hk->hv", memory, per_head(q[row])).ravel()
        if entry:
            decay_stash[entry], key_stash[entry], update_stash[entry] = decay, k[row], update
    return y


def key_head_of(value_heads: int, key_heads: int, tiled: int) -> Ints:
    """For each value head."""
    heads = np.arange(value_heads, dtype=np.int32)
    return heads % key_heads if tiled else heads // (value_heads // key_heads)


def _windows(
    x: Floats, positions: Ints, spans: Ints, slots: Ints, carries: Ints, window: Floats, stash: Floats
) -> Iterator[tuple[int, Floats]]:
    """Each row, with its window followed by the row itself."""

    def advance(past: Floats, newest: Floats) -> Floats:
        inputs = np.vstack([past, newest])
        past[:] = inputs[1:]
        return inputs

    for row, past, entry in _rows(window, positions, spans, slots, carries, lambda past, at: advance(past, stash[at])):
        yield row, advance(past, x[row])
        if entry:
            stash[entry] = x[row]


def _rows(
    state: Floats, positions: Ints, spans: Ints, slots: Ints, carries: Ints, replay: Callable[[Floats, Entry], object]
) -> Iterator[tuple[int, Floats, Entry | None]]:
    """Each row, the state that it is to advance, and where it is to be logged if it is tentative."""
    for (start, stop), slot, (stash, pending, write_back, tentative) in zip(spans, slots, carries, strict=True):
        if start < stop and positions[start] == 0:
            state[slot] = 0
        memory = state[slot].copy()
        for index in range(pending):
            replay(memory, (stash, index))
        if write_back:
            state[slot] = memory
        for index, row in enumerate(range(start, stop), 0 if write_back else pending):
            yield (row, memory, (stash, index)) if tentative else (row, state[slot], None)
