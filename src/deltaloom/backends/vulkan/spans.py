"""Writes the WGSL that reads a span of a quantised row, from the type's `BlockLayout`.

Any layout can be read a number at a time. Codes that fill a vector, and single bits in order, are read 16 at once.
`wgsl/spans.wgsl` has the variables and functions that the text names.
"""

from collections.abc import Sequence
from functools import cache
from itertools import groupby

from deltaloom.backends.vulkan.panels import Panels
from deltaloom.formats.block_layout import SPAN, Field, Numbers, Unit

_HALF = SPAN // 2
_EACH_BYTE = 0x01010101


@cache
def span_reader(port: str, panels: Panels) -> str:
    """Statements that return the `Span` of `record`, `lane` and `span`."""
    layout, reader = panels.dtype.layout, _Reader(port, panels)
    assert layout

    def of_half(numbers: Numbers | None, column: int) -> str:
        groups = [(first + column) // layout.group for first in reader.firsts]
        return reader.number(numbers, groups) if numbers else "1"

    def of_halves(numbers: Numbers | None) -> str:
        return f"vec2i({of_half(numbers, 0)}, {of_half(numbers, _HALF)})"

    low, high = (reader.codes(layout.codes, column) for column in (0, _HALF))
    steps, scale = of_halves(layout.scales), reader.unit(layout.unit)
    if layout.group >= SPAN:  # Both halves have one scale, which saves multiplying each.
        steps, scale = "vec2i(1)", f"{scale} * f32({of_half(layout.scales, 0)})"
    minimums = f"{reader.unit(layout.min_unit)} * vec2f({of_halves(layout.mins)})" if layout.min_unit else "vec2f()"
    lets = [f"let {name} = {expression};" for expression, name in reader.names.items()]
    return "\n".join([*lets, f"return Span({low}, {high}, {steps}, {scale}, {minimums});"])


class _Reader:
    """Each method gives an expression. What depends on the span is passed as a list, with an entry for each."""

    def __init__(self, port: str, panels: Panels) -> None:
        self._port, self._panels = port, panels
        self.firsts = range(0, panels.block, SPAN)  # Each span's first column.
        self.names: dict[str, str] = {}  # Of the expressions that are computed once, in order.

    def codes(self, numbers: Numbers, column: int) -> str:
        """A `vec4u` of 16 signed bytes, from this column of the span on."""
        # A look-up ignores the bits above an index, so a lone field needs no mask.
        masked = not numbers.levels or len(numbers.fields) > 1
        bits = " | ".join(
            f"({self._sixteen(field, column, masked=masked)} << vec4u({low}u))" for field, low in numbers.parts
        )
        if numbers.levels:
            return f"{self._port}_levels({bits})"
        if numbers.sign_bit == 128 or not numbers.least:
            return bits
        return f"centred(({bits}) ^ vec4u({numbers.sign_bit * _EACH_BYTE}u), {-numbers.least}u)"

    def number(self, numbers: Numbers, indices: Sequence[int]) -> str:
        """An `i32`."""
        if numbers.signed and numbers.fields[0].bits == numbers.bits:  # Shifting it to the top and back sets the sign.
            bits = self._bits([numbers.fields[0].place(index) for index in indices])
            return f"(bitcast<i32>({bits} << {32 - numbers.bits}u) >> {32 - numbers.bits}u)"
        bits = " | ".join(f"({self._one(field, indices)} << {low}u)" for field, low in numbers.parts)
        return f"(i32(({bits}) ^ {numbers.sign_bit}u) - {-numbers.least})"

    def unit(self, unit: Unit) -> str:
        """An `f32`."""
        low, high = (self._panels.place(8 * (unit.at + byte)) for byte in (0, 1))
        if unit.exponent:  # Zero for a subnormal.
            value = f"bitcast<f32>((max({self._one(Field(unit.at, 8), [0])}, 1u) - 1u) << 23u)"
        elif low % 16 == 0 and high == low + 8:
            value = f"unpack2x16float({self._bits([8 * unit.at])}).x"
        else:
            low_byte, high_byte = (self._one(Field(unit.at, 8), [byte]) for byte in (0, 1))
            value = f"unpack2x16float({low_byte} | ({high_byte} << 8u)).x"
        return value if unit.factor == 1 else f"({value} * {unit.factor}f)"

    def _sixteen(self, field: Field, column: int, *, masked: bool) -> str:
        """A `vec4u` with the field of 16 codes, a byte each."""
        columns = [[first + column + at for first in self.firsts] for at in range(_HALF)]
        places = [[self._panels.place(field.place(index)) for index in indices] for indices in columns]
        strides = {b - a for at in range(1, _HALF) for a, b in zip(places[at - 1], places[at], strict=True)}
        starts = places[0]
        if strides == {8} and all(start % 128 < 8 and start < 128 * self._panels.vectors for start in starts):
            vector, shift = self._vector([start // 128 for start in starts]), _by_span([start % 8 for start in starts])
            return f"field({vector}, {shift}, {field.mask}u)" if masked else f"({vector} >> vec4u({shift}))"
        if strides == {1} and all(start % 16 == 0 for start in starts):
            return f"spread({self._bits([field.place(index) for index in columns[0]])})"
        codes = [f"({self._one(field, indices)} << {at % 4 * 8}u)" for at, indices in enumerate(columns)]
        return f"vec4u({', '.join(' | '.join(codes[at : at + 4]) for at in range(0, _HALF, 4))})"

    def _one(self, field: Field, indices: Sequence[int]) -> str:
        """A `u32` with the field of one number."""
        return f"({self._bits([field.place(index) for index in indices])} & {field.mask}u)"

    def _bits(self, stored: Sequence[int]) -> str:
        """A `u32` that starts with this bit of the file's block. Only those up to the end of its half are sure."""
        places, end = [self._panels.place(bit) for bit in stored], 128 * self._panels.vectors
        if max(places) < end:
            return self._from_vectors(places)
        halves = self._from_halves([max(place - end, 0) for place in places])
        if min(places) >= end:
            return halves
        vectors = self._from_vectors([min(place, end - 1) for place in places])
        return f"select({vectors}, {halves}, {_by_span([int(place >= end) for place in places])} == 1u)"

    def _from_vectors(self, places: Sequence[int]) -> str:
        vector, words = self._vector([place // 128 for place in places]), [place // 32 % 4 for place in places]
        if len(set(words)) == 2:  # Quicker than an index that is known only at run time.
            second = _by_span([int(word == max(words)) for word in words])
            word = self._named(f"select({vector}[{min(words)}], {vector}[{max(words)}], {second} == 1u)")
        else:
            word = self._named(f"{vector}[{_by_span(words)}]")
        return f"({word} >> {_by_span([place % 32 for place in places])})"

    def _from_halves(self, places: Sequence[int]) -> str:
        half = self._named(f"{self._port}_half(record, lane, {_by_span([place // 16 for place in places])})")
        return f"({half} >> {_by_span([place % 16 for place in places])})"

    def _vector(self, indices: Sequence[int]) -> str:
        return self._named(f"{self._port}(record + {_by_span(indices)} * PANEL + lane)")

    def _named(self, expression: str) -> str:
        return self.names.setdefault(expression, f"held{len(self.names)}")


def _by_span(values: Sequence[int]) -> str:
    """`values[span]`, as arithmetic on the bits of `span` where each adds a fixed step."""
    steps = [values[1 << bit] - values[0] for bit in range(len(values).bit_length() - 1)]
    sums = [values[0] + sum(step * (span >> bit & 1) for bit, step in enumerate(steps)) for span in range(len(values))]
    if sums != list(values) or min(steps, default=0) < 0:
        return f"array({', '.join(f'{value}u' for value in values)})[span]"
    terms = [f"{values[0]}u"]
    for rate, neighbours in groupby(range(len(steps)), key=lambda bit: steps[bit] / 2**bit):  # Whose steps double.
        bits = list(neighbours)
        if rate:
            wrapped = f" % {1 << len(bits)}u" if bits[-1] < len(steps) - 1 else ""
            terms.append(f"span / {1 << bits[0]}u{wrapped} * {steps[bits[0]]}u")
    return f"({' + '.join(terms)})"
