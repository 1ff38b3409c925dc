"""Loads compiled kernels into this process and lays out their arguments. It needs LLVM's linker, but not Numba."""

import ctypes
import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from deltaloom.backends.cpu.isa import Isa

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class Variant:
    """A kernel, by its dotted path, and the constant that it is compiled for."""

    kernel: str
    constant: object

    @property
    def symbol(self) -> str:
        return f"{self.kernel.rpartition('.')[2]}_{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # "int", "float" or "view".
    words: int = 1  # For a view, its number of axes.
    itemsize: int = 0


@dataclass(frozen=True)
class Compiled:
    parameters: list[Parameter]
    code: bytes


@dataclass(frozen=True)
class Function:
    """A kernel that is ready to call."""

    address: int
    parameters: list[Parameter]

    @cached_property
    def integers(self) -> list[tuple[str, int]]:
        """Each integer parameter's name and word."""
        starts = accumulate((parameter.words for parameter in self.parameters), initial=0)
        return [(p.name, at) for p, at in zip(self.parameters, starts, strict=False) if p.kind == "int"]

    def pack(self, operands: Mapping[str, Any]) -> list[int]:
        """The argument words. A view that is None is a null pointer, and a view of bytes takes any array."""
        words: list[int] = []
        for parameter in self.parameters:
            operand = operands[parameter.name]
            if parameter.kind == "int":
                words.append(operand)
            elif parameter.kind == "float":
                words += struct.unpack("q", struct.pack("d", operand))
            elif operand is None:
                words += [0] * parameter.words
            elif operand.ndim == parameter.words and parameter.itemsize in (1, operand.itemsize):
                words += operand.ctypes.data, *(stride // parameter.itemsize for stride in operand.strides[:-1])
            else:
                raise TypeError(f"{parameter} does not take a {operand.dtype} array of shape {operand.shape}")
        return words

    def __call__(self, start: int, stop: int, **operands: Any) -> None:
        """Runs items [start, stop) on this thread, without the GIL."""
        words, scratch = np.array(self.pack(operands), np.int64), operands.get("scratch")
        _SIGNATURE(self.address)(words.ctypes.data, start, stop, None if scratch is None else scratch.ctypes.data)


def target_machine(isa: Isa) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    if isa.triple != llvm.get_process_triple():  # The others take 10 MiB.
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(isa.cpu, isa.features, opt=3, codemodel="jitdefault", jit=True)


@cache
def _linker(isa: Isa) -> llvm.ExecutionEngine:
    for name in "PyThread_acquire_lock", "PyThread_release_lock":
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))


def link(isa: Isa, variant: Variant, compiled: Compiled) -> Function:
    """The code stays loaded for the life of the process."""
    linker = _linker(isa)
    linker.add_object_file(llvm.ObjectFileRef.from_data(compiled.code))
    linker.finalize_object()
    return Function(linker.get_function_address(variant.symbol), compiled.parameters)
