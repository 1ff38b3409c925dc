"""F16 conversions in integer arithmetic. LLVM calls functions of these names where a processor has no instruction."""

from llvmlite import ir

from deltaloom.backends.cpu.vector.tiles import where
from deltaloom.backends.cpu.vector.values import F16, F32, U16, U32, Tile, emitting

_REBIAS = (127 - 15) << 23


def _widen(half: Tile) -> Tile:
    word = half.bits(U16).to(U32)
    size = word & 0x7FFF
    normal = where(size < 0x7C00, (size << 13) + _REBIAS, size << 13 | 0x7F800000)
    return (where(size < 0x400, (size.to(F32) * 2**-24).bits(U32), normal) | word >> 15 << 31).bits(F32)


def _narrow(single: Tile) -> Tile:
    """Rounds to nearest, and ties to even."""
    word = single.bits(U32)
    size = word & 0x7FFFFFFF
    subnormal = (size.bits(F32) + 0.5).bits(U32) & 0x7FF  # The sum's last place is a subnormal's.
    finite = where(size < _REBIAS + (1 << 23), subnormal, size - _REBIAS + 0xFFF + (size >> 13 & 1) >> 13)
    result = where(size > 0x7F800000, 0x7E00, where(size < 0x47800000, finite, 0x7C00))
    return (result | word >> 31 << 15).to(U16)


def half_conversions(triple: str) -> ir.Module:
    """macOS passes a half to them in an integer register, and other systems in a float one."""
    module, half = ir.Module(), U16 if "apple" in triple else F16
    for name, source, target, convert in ("__extendhfsf2", half, F32, _widen), ("__truncsfhf2", F32, half, _narrow):
        function = ir.Function(module, ir.FunctionType(target.llvm(), [source.llvm()]), name)
        with emitting(emit := ir.IRBuilder(function.append_basic_block())):
            emit.ret(*convert(Tile(source, 1, function.args)).bits(target).rows)
    return module
