"""Tiles and views. Their operators emit LLVM IR into the function that is being compiled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from llvmlite import ir

_builders: list[ir.IRBuilder] = []


def builder() -> ir.IRBuilder:
    return _builders[-1]


@contextmanager
def emitting(target: ir.IRBuilder) -> Iterator[None]:
    _builders.append(target)
    try:
        yield
    finally:
        _builders.pop()


@dataclass(frozen=True)
class Element:
    """A lane's type. A "pair" is two signed halves that add separately; "brain" is bfloat16."""

    kind: Literal["float", "brain", "signed", "unsigned", "pair"]
    bits: int

    def llvm(self, lanes: int = 1) -> ir.Type:
        floats = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}
        scalar = floats[self.bits] if self.kind == "float" else ir.IntType(self.bits)
        return ir.VectorType(scalar, lanes) if lanes > 1 else scalar


F16, F32, F64 = (Element("float", bits) for bits in (16, 32, 64))
I8, I16, I32, I64 = (Element("signed", bits) for bits in (8, 16, 32, 64))
BOOL, U8, U16, U32 = (Element("unsigned", bits) for bits in (1, 8, 16, 32))
BF16, PAIR = Element("brain", 16), Element("pair", 32)

Operand: TypeAlias = "Tile | float"
Index: TypeAlias = "Tile | int"
Number: TypeAlias = Any  # A scalar that is a `Tile` in an inline function, and an int or a float in a routine.
Views: TypeAlias = "tuple[View, ...]"
Indices: TypeAlias = "Index | tuple[Index, ...]"


def _arithmetic(real: str, signed: str, unsigned: str, *, swap: bool = False) -> Callable[["Tile", Operand], "Tile"]:
    def operator(left: "Tile", right: Operand) -> "Tile":
        a, b = reversed(alike(left, right)) if swap else alike(left, right)
        if a.element == PAIR:
            return each_row(getattr(builder(), signed), a.bits(I16), b.bits(I16)).bits(PAIR)
        name = {"float": real, "signed": signed, "unsigned": unsigned}[a.element.kind]
        return each_row(getattr(builder(), name), a, b)

    return operator


def _comparison(symbol: str) -> Callable[["Tile", Operand], "Tile"]:
    def operator(left: "Tile", right: Operand) -> "Tile":
        a, b = alike(left, right)
        name = {"float": "fcmp_ordered", "signed": "icmp_signed", "unsigned": "icmp_unsigned"}[a.element.kind]
        return replace(each_row(lambda x, y: getattr(builder(), name)(symbol, x, y), a, b), element=BOOL)

    return operator


@dataclass(frozen=True, eq=False)
class Tile:
    """Rows of `lanes` elements. One row of one lane is a scalar, and routines see it as a number."""

    element: Element
    lanes: int
    rows: tuple[ir.Value, ...]

    __add__ = __radd__ = _arithmetic("fadd", "add", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub", "sub"), _arithmetic("fsub", "sub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "", ""), _arithmetic("fdiv", "", "", swap=True)
    __and__, __or__, __xor__ = (_arithmetic("", name, name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __neg__(self) -> "Tile":
        return each_row(builder().fneg, self) if self.element.kind == "float" else 0 - self

    def __getitem__(self, row: int) -> "Tile":
        return replace(self, rows=(self.rows[row],))

    @property
    def scalar(self) -> bool:
        return self.lanes == len(self.rows) == 1

    def to(self, element: Element) -> "Tile":
        """The same numbers in another type."""
        source = self.element
        if element == source:
            return self
        if source == BF16:
            return (self.bits(U16).to(U32) << 16).bits(F32).to(element)
        signed, wider = source.kind == "signed", element.bits > source.bits
        if source.kind == "float":
            name = "fptosi" if element.kind != "float" else "fpext" if wider else "fptrunc"
        elif element.kind == "float":
            name = "sitofp" if signed else "uitofp"
        else:
            name = "trunc" if not wider else "sext" if signed else "zext"
        convert, target = getattr(builder(), name), element.llvm(self.lanes)
        return Tile(element, self.lanes, tuple(convert(row, target) for row in self.rows))

    def bits(self, element: Element) -> "Tile":
        """The same bytes as another type, in as many lanes as they fill."""
        lanes = self.lanes * self.element.bits // element.bits
        return Tile(element, lanes, tuple(builder().bitcast(row, element.llvm(lanes)) for row in self.rows))

    def pick(self, lanes: Sequence[int], more: "Tile | None" = None) -> "Tile":
        """The given lanes of each row, counting on into the lanes of `more`."""
        emit, mask = builder(), ir.VectorType(I32.llvm(), len(lanes))(list(lanes))

        def shuffle(row: ir.Value, other: ir.Value) -> ir.Value:
            if self.lanes == 1:
                row = other = emit.insert_element(ir.VectorType(row.type, 1)(ir.Undefined), row, I32.llvm()(0))
            if len(lanes) == 1:
                return emit.extract_element(row, I32.llvm()(lanes[0]))
            return emit.shuffle_vector(row, other, mask)

        return Tile(self.element, len(lanes), tuple(map(shuffle, self.rows, (more or self).rows)))


def as_tile(value: Operand, element: Element) -> Tile:
    if isinstance(value, Tile):
        return value.to(element)
    return Tile(element, 1, (element.llvm()(float(value) if element.kind == "float" else int(value)),))


def spread(*tiles: Tile) -> list[Tile]:
    """Broadcasts tiles to one shape."""
    lanes, rows = max(tile.lanes for tile in tiles), max(len(tile.rows) for tile in tiles)
    if any(tile.lanes not in (1, lanes) or len(tile.rows) not in (1, rows) for tile in tiles):
        raise TypeError(f"shapes do not broadcast: {[(len(tile.rows), tile.lanes) for tile in tiles]}")
    wide = (tile if tile.lanes == lanes else tile.pick([0] * lanes) for tile in tiles)
    return [replace(tile, rows=tile.rows * (rows // len(tile.rows))) for tile in wide]


def alike(*operands: Operand) -> list[Tile]:
    """Brings operands to one element and shape. Scalars take the element of the others, or else the widest."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    if len(elements := {tile.element for tile in tiles if not tile.scalar}) > 1:
        raise TypeError(f"tiles of different elements: {elements}")
    candidates = elements or [tile.element for tile in tiles]
    element = max(candidates, key=lambda element: (element.kind == "float", element.bits))
    return spread(*(as_tile(operand, element) for operand in operands))


def each_row(emit: Callable[..., ir.Value], *tiles: Tile) -> Tile:
    return replace(tiles[-1], rows=tuple(map(emit, *(tile.rows for tile in tiles))))


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic, or a C function of this process."""
    module, signature = builder().module, ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


@dataclass(frozen=True, eq=False)
class View:
    """Memory as an array of unknown extent. `strides` are in elements, for every axis but the last.

    Indexing drops leading axes, and reads a scalar when none is left. `view + n` starts n elements further on.
    """

    element: Element
    pointer: ir.Value  # To bytes.
    strides: tuple[Tile, ...] = ()

    def __add__(self, elements: Index) -> "View":
        offset = as_tile(elements, I64) * (self.element.bits // 8)
        return replace(self, pointer=builder().gep(self.pointer, offset.rows))

    def __getitem__(self, index: Indices) -> Any:
        view, whole = self._walk(index)
        return view.read(1) if whole else view

    def __setitem__(self, index: Indices, value: Operand) -> None:
        self._walk(index)[0].write(as_tile(value, self.element))

    def address(self, lanes: int = 1) -> ir.Value:
        return builder().bitcast(self.pointer, self.element.llvm(lanes).as_pointer())

    def read(self, lanes: int) -> Tile:
        """One row. Floats of 16 bits are widened."""
        row = Tile(self.element, lanes, (builder().load(self.address(lanes), align=1),))
        return row.to(F32) if self.element in (F16, BF16) else row

    def write(self, row: Tile) -> None:
        (value,) = row.to(self.element).rows
        builder().store(value, self.address(row.lanes), align=1)

    def _walk(self, index: Indices) -> tuple["View", bool]:
        indices, view = index if isinstance(index, tuple) else (index,), self
        for position, stride in zip(indices, (*self.strides, as_tile(1, I64))[: len(indices)], strict=True):
            view += stride * position
        return replace(view, strides=self.strides[len(indices) :]), len(indices) > len(self.strides)
