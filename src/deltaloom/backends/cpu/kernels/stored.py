"""Reads the parts of one block as its tensor stores it, from the type's `BlockLayout`."""

from collections.abc import Sequence

from deltaloom.backends.cpu.vector.tiles import constants, full, join, maximum, merged
from deltaloom.backends.cpu.vector.values import U8, U16, Tile, View
from deltaloom.backends.cpu.vector.views import load, typed
from deltaloom.formats.block_layout import Field, Numbers, Unit


def read_bits(block: View, numbers: Numbers, indices: Sequence[int]) -> Tile:
    """A byte for each of these numbers, with its bits as they are stored."""
    return merged([_field(block, field, indices) << low for field, low in numbers.parts])


def read_values(block: View, numbers: Numbers | None, indices: Sequence[int]) -> Tile:
    """The same with each one's value, in two's complement. Numbers that a type does not have are 1."""
    if not numbers:
        return full(1, len(indices), 1, U8)
    return (read_bits(block, numbers, indices) ^ numbers.sign_bit) + numbers.least % 256


def read_unit(block: View, unit: Unit) -> Tile:
    """The bits of an f16, or of a bfloat16 for an exponent. It has the sign of the unit's factor, and not its size."""
    if unit.exponent:  # Kernels take subnormals, the two smallest, as zero.
        bits: Tile = maximum(block[unit.at].to(U16), 1) - 1 << 7
    else:
        bits = typed(block + unit.at, U16)[0]
    return bits ^ (unit.factor < 0) << 15


def _field(block: View, field: Field, indices: Sequence[int]) -> Tile:
    """A run at a time where there are runs, since one shift for all lanes is the quickest."""
    run = field.run if field.run > 1 else len(indices)
    return join([_gathered(block, field, indices[at : at + run]) for at in range(0, len(indices), run)])


def _gathered(block: View, field: Field, indices: Sequence[int]) -> Tile:
    places, shifts = zip(*(divmod(field.place(index), 8) for index in indices), strict=True)
    first = min(places)
    held = load(block, first, max(places) + 1 - first).pick([place - first for place in places])
    return held >> constants(shifts, U8) & field.mask
