"""The int8 dot product and table look-up, for each instruction set. All are exact, so all give the same integers.

A 32-bit lane holds four bytes: four columns of one weight row, or of one row of activations. Products gather in a
partial sum, which is a `PAIR` where the instruction set sums in 16 bits and an `I32` elsewhere.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.vector.tiles import full, join, split, stack, where
from deltaloom.backends.cpu.vector.values import I8, I16, I32, PAIR, U8, U32, Element, Tile, View, builder, call, spread
from deltaloom.backends.cpu.vector.views import load, typed


def partial_element(isa: Isa, bits: int) -> Element:
    return PAIR if isa.dot == "pairs" and bits < 8 else I32


def longest_run(isa: Isa, bits: int, zero: int) -> int:
    """How many `dot4`s a partial sum can take, if it starts at -zero times the sum of their activations.

    A pair may wrap on the way, since only its final value has to fit.
    """
    largest_product = max(zero, 2**bits - 1 - zero) * 127
    return (2**15 - 1) // (2 * largest_product) if partial_element(isa, bits) == PAIR else 2**15


def fours(isa: Isa, x: View, step: int, rows: int) -> Tile:
    """Word `step` of each row of a matrix of activations, for `dot4`."""
    if isa.dot != "sdot":
        return load(typed(x, U32), step, 1, rows)
    return load(typed(x, U32), step & -4, 4, rows).pick([step % 4] * isa.panel)  # `sdot` takes any lane of a register.


def dot4(isa: Isa, bits: int, partial: Tile, codes: Tile, activations: Tile) -> Tile:
    """Adds the four products in each lane. Codes are unsigned, but signed at 8 bits if `isa.signed_bytes`."""
    if isa.dot == "plain":
        signed = bits == 8 and isa.signed_bytes
        return sum((_field(codes, at, 8, signed) * _field(activations, at, 8) for at in range(0, 32, 8)), partial)

    def vnni(sums: Tile, left: Tile, right: Tile) -> Tile:  # LLVM has the one name for AVX-VNNI's form too.
        return _intrinsic(f"x86.avx512.vpdpbusd.{32 * isa.lanes}", I32, sums, left.bits(U8), right.bits(I8))

    def sdot(sums: Tile, left: Tile, right: Tile) -> Tile:  # Codes of under 8 bits are the same when signed.
        return _intrinsic("aarch64.neon.sdot.v4i32.v16i8", I32, sums, left.bits(I8), right.bits(I8))

    def pairs(sums: Tile, left: Tile, right: Tile) -> Tile:
        left, right = left.bits(I8), right.bits(I8)
        if bits < 8:
            return _pinned(sums + _intrinsic("x86.avx2.pmadd.ub.sw", I16, left, right).bits(PAIR))
        # Two products of whole bytes fit 16 bits only if the unsigned side is at most 128: move the sign across.
        left, right = (_intrinsic("x86.avx2.psign.b", I8, side, left) for side in (left, right))
        products = _intrinsic("x86.avx2.pmadd.ub.sw", I16, left, right)
        return _pinned(sums + _intrinsic("x86.avx2.pmadd.wd", I32, products, (products & 0) + 1))

    return _each_register(isa, {"vnni": vnni, "sdot": sdot, "pairs": pairs}[isa.dot], partial, codes, activations)


def dot2(isa: Isa, whole: Tile, a: Tile, b: Tile) -> Tile:
    """Adds the two products in each lane of two tiles of pairs."""
    if isa.dot == "plain":
        return sum((_field(a, at, 16) * _field(b, at, 16) for at in (0, 16)), whole)
    if isa.dot == "sdot":  # Widening halves that stand apart becomes part of the product, `smlal`.
        return sum((_half(a, which) * _half(b, which) for which in (0, 1)), whole)

    def pmaddwd(sums: Tile, left: Tile, right: Tile) -> Tile:
        name = "x86.avx2.pmadd.wd" if isa.lanes == 8 else "x86.avx512.pmaddw.d.512"
        return _pinned(sums + _intrinsic(name, I32, left.bits(I16), right.bits(I16)))

    return _each_register(isa, pmaddwd, whole, a, b)


def look_up(isa: Isa, table: Sequence[int], indices: Tile) -> Tile:
    """Replaces each byte of the words by its entry in a table of 8 or 16 bytes."""

    def shuffle(register: Tile) -> Tile:  # Each 16 bytes of a register need their own copy of the table.
        copies = I8.llvm(4 * isa.lanes)([table[at % len(table)] for at in range(4 * isa.lanes)])
        name = {4: "aarch64.neon.tbl1.v16i8", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[isa.lanes]
        return _intrinsic(name, I8, Tile(I8, 4 * isa.lanes, (copies,)), register.bits(I8)).bits(U32)

    if isa.dot != "plain":
        return _each_register(isa, shuffle, indices)
    # Portable IR has no shuffle by a variable, so each bit of the index halves the candidates.
    index, candidates = indices.bits(U8), [full(entry % 256, 1, 1, U8) for entry in table]
    for bit in range((len(table) - 1).bit_length()):
        odd = index & 1 << bit > 0
        candidates = [where(odd, *reversed(candidates[at : at + 2])) for at in range(0, len(candidates), 2)]
    return candidates[0].bits(U32)


def as_factor(scale: Tile, partial: Element) -> Tile:
    """Small integers in the form that `add_scaled` takes."""
    if partial == PAIR:
        return scale.pick([lane // 2 for lane in range(2 * scale.lanes)]).to(I16).bits(PAIR)
    return scale.to(I32)


def add_scaled(isa: Isa, whole: Tile, partial: Tile, factor: Tile) -> Tile:
    """whole + partial * factor, in 32 bits."""
    return dot2(isa, whole, partial, factor) if partial.element == PAIR else whole + partial * factor


def _field(words: Tile, at: int, bits: int, signed: bool = True) -> Tile:
    return words.bits(I32) << 32 - at - bits >> 32 - bits if signed else words.bits(I32) >> at & 2**bits - 1


def _half(pairs: Tile, which: int) -> Tile:
    return pairs.bits(I16).pick(range(which, 2 * pairs.lanes, 2)).to(I32)


def _each_register(isa: Isa, emit: Callable[..., Tile], *tiles: Tile) -> Tile:
    tiles = tuple(spread(*tiles))
    rows = ([split(tile[row], isa.lanes) for tile in tiles] for row in range(len(tiles[0].rows)))
    return stack([join(list(map(emit, *registers))) for registers in rows])


def _intrinsic(name: str, element: Element, *registers: Tile) -> Tile:
    lanes = registers[0].lanes * registers[0].element.bits // element.bits
    return Tile(element, lanes, (call(f"llvm.{name}", element.llvm(lanes), *(tile.rows[0] for tile in registers)),))


def _pinned(register: Tile) -> Tile:
    """Stops LLVM from turning a chain of integer sums into a tree, which spills registers."""
    (value,) = register.rows
    pinned = builder().asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], True)
    return Tile(register.element, register.lanes, (pinned,))
