"""Moves tiles to and from memory, and names the kinds of view that a kernel can take."""

from dataclasses import replace
from typing import Annotated

from llvmlite import ir

from deltaloom.backends.cpu.vector.bridge import inline
from deltaloom.backends.cpu.vector.target import family
from deltaloom.backends.cpu.vector.threads import address_of, view_at
from deltaloom.backends.cpu.vector.tiles import iota, join, llvm_suffix, stack
from deltaloom.backends.cpu.vector.values import (
    F16,
    F32,
    I32,
    I64,
    U8,
    Element,
    Index,
    Tile,
    View,
    as_tile,
    builder,
    call,
)

LINE = 64  # Bytes in a cache line.

# A kernel's annotations give each view's element and number of axes.
Bytes = Annotated[View, U8, 1]
Bytes2 = Annotated[View, U8, 2]
Bytes5 = Annotated[View, U8, 5]
Floats = Annotated[View, F32, 1]
Floats2 = Annotated[View, F32, 2]
Floats3 = Annotated[View, F32, 3]
Floats4 = Annotated[View, F32, 4]
Floats5 = Annotated[View, F32, 5]
Halves2 = Annotated[View, F16, 2]
Halves4 = Annotated[View, F16, 4]
Ints = Annotated[View, I32, 1]
Ints2 = Annotated[View, I32, 2]
Ints3 = Annotated[View, I32, 3]
Longs = Annotated[View, I64, 1]
Longs2 = Annotated[View, I64, 2]


@inline
def typed(view: View, element: Element) -> View:
    """The same memory and axes, with another element."""
    grow, shrink = ((bits // 8).bit_length() - 1 for bits in (view.element.bits, element.bits))
    return View(element, view.pointer, tuple(stride << grow >> shrink for stride in view.strides))


@inline
def rows_of(view: View, width: Index) -> View:
    """The same memory as a matrix."""
    return replace(view, strides=(as_tile(width, I64),))


@inline
def rows_from(view: View, row: Index) -> View:
    """`view[row:]`."""
    return view + view.strides[0] * row


@inline
def every(view: View, step: Index) -> View:
    """`view[::step]`."""
    return replace(view, strides=(view.strides[0] * step, *view.strides[1:]))


@inline
def absent() -> View:
    """A matrix of floats for an optional port that is not bound."""
    return rows_of(view_at(0, F32), 0)


@inline
def present(view: View) -> Tile:
    """Whether an optional port is bound."""
    return address_of(view) > 0


@inline
def load(view: View, at: Index, lanes: int, rows: int = 1) -> Tile:
    """`view[at : at + lanes]`, or `view[:rows, at : at + lanes]` of a matrix."""
    return stack([((view[row] if view.strides else view) + at).read(lanes) for row in range(rows)])


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    def descr(self, text: list[str]) -> None:
        super().descr(text)
        text[-1] = text[-1].replace("load", "load volatile", 1)


def load_in_order(view: View, lanes: int, register_lanes: int) -> Tile:
    """`load` of one row, a register at a time. LLVM moves no such load past another."""
    registers = [(view + at).read(register_lanes) for at in range(0, lanes, register_lanes)]
    for register in registers:
        register.rows[0].__class__ = _VolatileLoad  # llvmlite has no word for it.
    return join(registers)


@inline
def store(view: View, at: Index, tile: Tile) -> None:
    """The reverse of `load`, converting to the view's element."""
    for row in range(len(tile.rows)):
        ((view[row] if view.strides else view) + at).write(tile[row])


@inline
def load_below(view: View, at: Index, lanes: int, end: Index, padding: float = 0) -> Tile:
    """`load` of one row that touches nothing from `end` on, and has `padding` there."""
    fill, address = as_tile(padding, view.element).pick([0] * lanes), (view + at).address(lanes)

    def masked() -> ir.Value:
        name, (pad,) = f"llvm.masked.load.{llvm_suffix(fill)}.p0", fill.rows
        return call(name, pad.type, address, I32.llvm()(1), _below(at, lanes, end), pad)

    if family() == "x86_64":
        return replace(fill, rows=(masked(),))
    with builder().if_else(_within(at, lanes, end), likely=True) as (whole, partial):
        with whole:
            loaded = builder().load(address, align=1), builder().block
        with partial:  # NEON has no masks, so this is a branch for each lane.
            padded = masked(), builder().block
    row = builder().phi(fill.rows[0].type)
    for value, block in loaded, padded:
        row.add_incoming(value, block)
    return replace(fill, rows=(row,))


@inline
def store_below(view: View, at: Index, row: Tile, end: Index) -> None:
    """`store` of one row that touches nothing from `end` on."""
    with builder().if_else(_within(at, row.lanes, end), likely=True) as (whole, partial):
        with whole:
            store(view, at, row)
        with partial:  # Masked stores are slow on AMD's processors.
            name, address = f"llvm.masked.store.{llvm_suffix(row)}.p0", (view + at).address(row.lanes)
            call(name, ir.VoidType(), *row.rows, address, I32.llvm()(1), _below(at, row.lanes, end))


@inline
def scatter(view: View, column: Index, row: Tile) -> None:
    """Stores a row's lanes down a column of a matrix."""
    row = row.to(view.element)
    for lane in range(row.lanes):
        view[lane, column] = row.pick([lane])


@inline
def prefetch(view: View, at: Index, count: int = 1, to_write: bool = False) -> None:
    """Asks for `view[at : at + count]`, which need not exist."""
    for offset in range(0, count * view.element.bits // 8, LINE):
        line = typed(view + at, U8) + offset
        call("llvm.prefetch.p0", ir.VoidType(), line.pointer, *map(I32.llvm(), (int(to_write), 3, 1)))


def _within(at: Index, lanes: int, end: Index) -> ir.Value:
    return (as_tile(at, I64) + lanes <= end).rows[0]


def _below(at: Index, lanes: int, end: Index) -> ir.Value:
    return (iota(lanes) < as_tile(end, I64) - at).rows[0]
