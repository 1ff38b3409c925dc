"""Compiles a kernel to object code with the one C signature:

    void kernel(const int64 *arguments, int64 start, int64 stop, void *scratch)

`arguments` has a word for each number, and a pointer and the leading strides for each view. No address is compiled
in, so the code can be stored and loaded by a process that never imports Numba.
"""

import importlib
import inspect
from typing import get_args

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.native import Compiled, Parameter, Variant, target_machine
from deltaloom.backends.cpu.vector.bridge import link_routines
from deltaloom.backends.cpu.vector.halves import half_conversions
from deltaloom.backends.cpu.vector.target import targeting
from deltaloom.backends.cpu.vector.values import F32, F64, I64, U8, Tile, View, emitting


def compile_kernel(isa: Isa, variant: Variant) -> Compiled:
    module, parameters = optimised_module(isa, variant)
    return Compiled(parameters, target_machine(isa).emit_object(module))


def optimised_module(isa: Isa, variant: Variant) -> tuple[llvm.ModuleRef, list[Parameter]]:
    with global_compiler_lock, targeting(isa.family):
        cpu_target.target_context.refresh()
        entry, parameters = _entry_point(variant)
    machine = target_machine(isa)
    module = _parsed(entry, machine)
    link_routines(module)
    _hide_all_but(module, variant.symbol)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # Kernels do their own.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    if isa.dot == "plain":  # Only code generation calls these, so the passes would have dropped them.
        module.link_in(_parsed(half_conversions(isa.triple), machine))
        _hide_all_but(module, variant.symbol)
    return module, parameters


def _parsed(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return llvm.parse_assembly(str(module))


def _hide_all_but(module: llvm.ModuleRef, symbol: str) -> None:
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"


def _entry_point(variant: Variant) -> tuple[ir.Module, list[Parameter]]:
    """A function that unpacks the arguments, as the kernel's annotations describe them, and calls it."""
    module_name, _, function_name = variant.kernel.rpartition(".")
    kernel = getattr(importlib.import_module(module_name), function_name)
    module, pointer, word = ir.Module(variant.symbol), U8.llvm().as_pointer(), I64.llvm()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, word, word, pointer]), variant.symbol)
    emit = ir.IRBuilder(function.append_basic_block())
    words, start, stop, scratch = function.args
    given = {"start": Tile(I64, 1, (start,)), "stop": Tile(I64, 1, (stop,)), "scratch": View(U8, scratch)}
    parameters: list[Parameter] = []
    arguments: list[object] = [variant.constant]
    with emitting(emit):
        cursor = View(I64, words)
        for name, parameter in list(inspect.signature(kernel).parameters.items())[1:]:
            if name in given:
                arguments.append(given[name])
                continue
            if parameter.annotation in (int, float):
                parameters.append(Parameter(name, parameter.annotation.__name__))
                arguments.append(cursor[0] if parameter.annotation is int else cursor[0].bits(F64).to(F32))
            else:
                _, element, axes = get_args(parameter.annotation)
                parameters.append(Parameter(name, "view", axes, element.bits // 8))
                strides = tuple(cursor[axis] for axis in range(1, axes))
                arguments.append(View(element, emit.inttoptr(cursor[0].rows[0], pointer), strides))
            cursor += parameters[-1].words
        kernel(*arguments)
    emit.ret_void()
    return module, parameters
