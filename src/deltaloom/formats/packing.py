"""Reads and writes the blocks of any type that has a layout, in NumPy."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.block_layout import Field, Numbers, Unit
from deltaloom.formats.dtypes import DType

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


def decode(dtype: DType, stored: Bytes) -> Floats:
    """Rows of blocks, as rows of weights."""
    layout, blocks = dtype.layout, stored.reshape(-1, dtype.block_bytes)
    assert layout
    groups = dtype.block // layout.group

    def of_groups(unit: Unit, numbers: Numbers | None) -> Floats:
        values = _unit(unit, blocks) * _read(numbers, blocks, groups) if numbers else _unit(unit, blocks)
        return values[..., None]

    weights = _read(layout.codes, blocks, dtype.block).astype(np.float32).reshape(-1, groups, layout.group)
    weights *= of_groups(layout.unit, layout.scales)
    if layout.min_unit:
        weights -= of_groups(layout.min_unit, layout.mins)
    return weights.reshape(len(stored), stored.shape[1] // dtype.block_bytes * dtype.block)


def pack(dtype: DType, units: list[Floats], *numbers: Bytes) -> Bytes:
    """Blocks, from each f16 unit as [blocks], and the bits of the codes and any scales and mins as [blocks, ...]."""
    layout = dtype.layout
    assert layout
    blocks = np.zeros_like(numbers[0], shape=(len(numbers[0]), dtype.block_bytes))  # In the codes' order of axes.
    for unit, values in zip(layout.units, units, strict=True):
        blocks[:, unit.at : unit.at + 2] = values.astype("<f2")[:, None].view(np.uint8)
    for kind, bits in zip(filter(None, (layout.codes, layout.scales, layout.mins)), numbers, strict=True):
        for field, low in kind.parts:
            _write(field, bits if field.bits == kind.bits else _part(bits, field, low), blocks)
    return blocks


def _part(bits: Bytes, field: Field, low: int) -> Bytes:
    return (bits >> np.uint8(low) if low else bits) & np.uint8(field.mask)


def _write(field: Field, values: Bytes, blocks: Bytes) -> None:
    runs = _in_runs(field, values)
    for place, turns in _places(field, runs, blocks):
        # NumPy multiplies bytes faster than it shifts them, and is quickest along the values' own long axis.
        joined = reduce(or_, (runs[:, :, turn] * (1 << shift) if shift else runs[:, :, turn] for turn, shift in turns))
        np.bitwise_or(place, joined, out=place, order="F" if values.flags.f_contiguous else "C")


def _unit(unit: Unit, blocks: Bytes) -> Floats:
    """[blocks, 1]"""
    if unit.exponent:
        values: Floats = np.ldexp(np.float32(1), blocks[:, unit.at, None].astype(np.int32) - 128)
    else:
        values = blocks[:, unit.at : unit.at + 2].copy().view("<f2").astype(np.float32)
    return values * np.float32(unit.factor)


def _read(numbers: Numbers, blocks: Bytes, count: int) -> NDArray[np.int8]:
    """[blocks, count]"""
    bits = np.zeros((len(blocks), count), np.uint8)
    for field, low in numbers.parts:
        if field == Field(field.at, 1):  # Plain bits in order, for which NumPy has a quick way.
            bits |= np.unpackbits(blocks[:, field.at :][:, : -(-count // 8)], 1, count, "little") * np.uint8(1 << low)
            continue
        runs = _in_runs(field, bits)
        for place, turns in _places(field, runs, blocks):
            for turn, shift in turns:
                runs[:, :, turn] |= (place >> shift & field.mask) * np.uint8(1 << low)
    if numbers.levels:
        return np.array(numbers.levels, np.int8).take(bits)
    values: NDArray[np.int8] = (bits ^ numbers.sign_bit).view(np.int8) + np.int8(numbers.least)
    return values


def _in_runs(field: Field, numbers: Bytes) -> Bytes:
    """[blocks, ...] as [blocks, repeats, turns, run]."""
    blocks, count = len(numbers), math.prod(numbers.shape[1:])
    run = min(field.run, count)
    turns = min(8 // field.bits, count // run)
    return numbers.reshape(blocks, count // (turns * run), turns, run)


def _places(field: Field, runs: Bytes, blocks: Bytes) -> Iterator[tuple[Bytes, list[tuple[int, int]]]]:
    """Views of the bytes that hold the runs, each with the turns that share it and their lowest bits."""
    count, repeats, turns, run = runs.shape
    sharing = defaultdict(list)
    for turn in range(turns):
        at, shift = divmod(field.place(turn * run), 8)
        sharing[at].append((turn, shift))
    for at, held in sharing.items():
        yield blocks[:, at : at + repeats * run].reshape(count, repeats, run), held
