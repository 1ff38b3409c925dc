"""Where a quantised block keeps its numbers. Every back end derives its reader from this, and the encoders a writer."""

from collections.abc import Sequence
from dataclasses import dataclass

SPAN = 32  # The columns that a reader takes at a time.


@dataclass(frozen=True)
class Field:
    """`bits` bits of each number, from bit `shift` of byte `at` on.

    A `run` of numbers lies in as many neighbouring bytes. The next run has the next bits of the same bytes, or starts
    `hop` bits on if that is given. When the bytes are full, the pattern repeats in those that follow.

    So Field(2, 4, run=16) has numbers 0-15 in the low halves of bytes 2-17, and 16-31 in their high halves. With
    hop=132, 16 bytes and 4 bits, the latter would be in the high halves of bytes 18-33.
    """

    at: int
    bits: int
    run: int = 1
    shift: int = 0
    hop: int = 0

    def __post_init__(self) -> None:
        if self.bits not in (1, 2, 4, 8) or self.run.bit_count() != 1:
            raise ValueError(f"{self} must have 1, 2, 4 or 8 bits, and a run that is a power of two")
        if self.shift % self.bits or self.hop % self.bits:
            raise ValueError(f"{self} would straddle two bytes; give each byte's bits a field of their own")

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    def place(self, index: int) -> int:
        """The bit of the block at which a number's field starts."""
        runs, column = divmod(index, self.run)
        repeats, turn = divmod(runs, 8 // self.bits)
        return 8 * (self.at + repeats * self.run + column) + self.shift + turn * (self.hop or self.bits)


@dataclass(frozen=True)
class Numbers:
    """Small integers, whose `fields` give the lowest bits first.

    Those bits are the number plus `zero`, or its two's complement if `signed`, or its index in `levels`.
    """

    fields: Sequence[Field]
    zero: int = 0
    signed: bool = False
    levels: Sequence[int] = ()

    def __post_init__(self) -> None:
        if self.levels and not len(self.levels) == 1 << self.bits <= 16:
            raise ValueError(f"{self} must have a level for each index, and at most 16")
        if (
            bool(self.zero) + self.signed + bool(self.levels) > 1
            or self.zero < 0
            or self.least < -128
            or self.most > 127
        ):
            raise ValueError(f"{self} must fit a signed byte, and have only one of zero, signed and levels")

    @property
    def bits(self) -> int:
        return sum(field.bits for field in self.fields)

    @property
    def parts(self) -> list[tuple[Field, int]]:
        """Each field, with the lowest bit that it gives."""
        return [(field, sum(lower.bits for lower in self.fields[:at])) for at, field in enumerate(self.fields)]

    @property
    def sign_bit(self) -> int:
        """Without levels, a number is `(bits ^ sign_bit) + least`."""
        return self.signed << self.bits - 1

    @property
    def least(self) -> int:
        return min(self.levels, default=-self.zero - self.sign_bit)

    @property
    def most(self) -> int:
        return max(self.levels, default=self.least + (1 << self.bits) - 1)


@dataclass(frozen=True)
class Unit:
    """`factor` times the f16 at byte `at`, or times 2 ** (that byte - 128) if it is an `exponent`."""

    at: int
    factor: float = 1.0
    exponent: bool = False


@dataclass(frozen=True)
class BlockLayout:
    """A weight is `unit * scale * code - min_unit * min`.

    A block has the units, each `group` of columns a scale and a min, and each column a code. Scales and mins that are
    not given are 1, and a `min_unit` that is not given is 0.
    """

    unit: Unit
    codes: Numbers
    scales: Numbers | None = None
    min_unit: Unit | None = None
    mins: Numbers | None = None
    group: int = SPAN

    def __post_init__(self) -> None:
        if self.group < SPAN // 2 or self.group.bit_count() != 1:
            raise ValueError(f"a group of {self.group} columns must be a power of two, and at least {SPAN // 2}")
        if any(numbers and numbers.levels for numbers in (self.scales, self.mins)):
            raise ValueError("only codes can have levels")
        if self.mins and (self.mins.least < 0 or not self.min_unit):
            raise ValueError("mins need a min_unit, and cannot be negative")

    @property
    def units(self) -> list[Unit]:
        return [self.unit, self.min_unit] if self.min_unit else [self.unit]
