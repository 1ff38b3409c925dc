"""Teaches Numba about tiles, views and compile-time constants, and defines `inline` and `routine`."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model, typeof_impl

from deltaloom.backends.cpu.vector.target import family
from deltaloom.backends.cpu.vector.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U8,
    Element,
    Tile,
    View,
    as_tile,
    builder,
    emitting,
)

P = ParamSpec("P")
R = TypeVar("R")

_NUMBERS = {F32: types.float32, F64: types.float64, I64: types.int64, BOOL: types.boolean}
_routines: dict[str, llvm.ModuleRef] = {}  # Each compiled routine's IR, by its symbol.


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Element, lanes: int, rows: int) -> None:
        self.element, self.lanes, self.rows = element, lanes, rows
        super().__init__(f"Tile({element.kind}{element.bits}, {rows}, {lanes})")


class ViewType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Element, axes: int) -> None:
        self.element, self.axes = element, axes
        super().__init__(f"View({element.kind}{element.bits}, {axes})")


class ConstantType(types.Dummy):  # type: ignore[misc]
    """A frozen Python object. Its attributes are constants too."""

    def __init__(self, value: object) -> None:
        self.value = value
        super().__init__(f"Constant({value!r})")


register_model(ConstantType)(models.OpaqueModel)
typeof_impl.register(Element)(lambda value, _: ConstantType(value))


@register_model(TileType)  # type: ignore[untyped-decorator]
def _tile_model(manager: Any, tile: TileType) -> Any:
    return models.PrimitiveModel(manager, tile, ir.ArrayType(tile.element.llvm(tile.lanes), tile.rows))


@register_model(ViewType)  # type: ignore[untyped-decorator]
def _view_model(manager: Any, view: ViewType) -> Any:
    fields = U8.llvm().as_pointer(), *[I64.llvm()] * (view.axes - 1)
    return models.PrimitiveModel(manager, view, ir.LiteralStructType(fields))


@templates.infer_getattr
class _ConstantAttribute(templates.AttributeTemplate):  # type: ignore[misc]
    key = ConstantType

    def generic_resolve(self, constant: ConstantType, name: str) -> Any:
        return _to_numba(getattr(constant.value, name))[0]


@lower_getattr_generic(ConstantType)  # type: ignore[untyped-decorator]
def _lower_attribute(context: Any, emit: ir.IRBuilder, constant: ConstantType, _: ir.Value, name: str) -> ir.Value:
    return _to_numba(getattr(constant.value, name))[1]


def _from_numba(kind: Any, value: ir.Value) -> Any:
    """A Numba value, as an inline function sees it."""
    emit = builder()
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, ConstantType):
        return kind.value
    if isinstance(kind, TileType):
        return Tile(kind.element, kind.lanes, tuple(cgutils.unpack_tuple(emit, value, kind.rows)))
    if isinstance(kind, ViewType):
        pointer, *strides = cgutils.unpack_tuple(emit, value, kind.axes)
        return View(kind.element, pointer, tuple(Tile(I64, 1, (stride,)) for stride in strides))
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_from_numba, kind, cgutils.unpack_tuple(emit, value, len(kind))))
    if kind == types.none:
        return None
    number = Tile(next(element for element, match in _NUMBERS.items() if match == kind), 1, (value,))
    return number.to(F32) if kind == types.float64 else number


def _to_numba(value: Any) -> tuple[Any, ir.Value]:
    """The reverse: a Numba type, and a value of it."""
    context = cpu_target.target_context
    if isinstance(value, float):
        value = as_tile(value, F32)
    if isinstance(value, int):
        return types.literal(value), (BOOL if isinstance(value, bool) else I64).llvm()(value)
    if isinstance(value, Tile):
        if value.scalar and value.element == I32:
            value = value.to(I64)
        if value.scalar and value.element in _NUMBERS:
            return _NUMBERS[value.element], value.rows[0]
        return TileType(value.element, value.lanes, len(value.rows)), cgutils.pack_array(builder(), value.rows)
    if isinstance(value, View):
        fields = [value.pointer, *(stride.rows[0] for stride in value.strides)]
        return ViewType(value.element, len(fields)), cgutils.pack_struct(builder(), fields)
    if isinstance(value, tuple):
        kinds, values = zip(*map(_to_numba, value), strict=True)
        kind = types.BaseTuple.from_types(kinds)
        return kind, context.make_tuple(builder(), kind, values)
    return types.none if value is None else ConstantType(value), context.get_dummy_value()


def _register(key: object, function: Callable[..., Any], patterns: Sequence[tuple[Any, ...]], guard: bool) -> None:
    """Makes `key` an intrinsic that runs `function`. Its result's type comes from a rehearsal."""

    def emit(target: ir.IRBuilder, kinds: Sequence[Any], values: Sequence[ir.Value]) -> tuple[Any, ir.Value]:
        with emitting(target):
            return _to_numba(function(*map(_from_numba, kinds, values)))

    @cache
    def signature(kinds: tuple[Any, ...]) -> Any:
        parameters = map(cpu_target.target_context.get_value_type, kinds)
        rehearsal = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), list(parameters)), "rehearsal")
        return templates.signature(emit(ir.IRBuilder(rehearsal.append_basic_block()), kinds, rehearsal.args)[0], *kinds)

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        prefer_literal = True

        def generic(self, kinds: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            ours = not guard or any(isinstance(kind, TileType | ViewType) for kind in kinds)
            return signature(tuple(kinds)) if ours and not keywords else None

    Template.key = key
    templates.infer_global(key, types.Function(Template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(lambda _, target, call, values: emit(target, call.args, values)[1])


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Lets routines call `function`, with positional arguments. Constants reach it as Python values."""
    _register(function, function, [(types.VarArg(types.Any),)], guard=False)
    return function


_BINARY = [(TileType, TileType), (TileType, types.Any), (types.Any, TileType), (ViewType, types.Any)]
for _name in "add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift", "lt", "le", "gt", "ge":
    for _key in {_name, f"i{_name.rstrip('_')}"} & vars(operator).keys():
        _register(getattr(operator, _key), getattr(operator, _name), _BINARY, guard=True)
_register(operator.neg, operator.neg, [(TileType,)], guard=True)
_register(operator.getitem, operator.getitem, [(ViewType, types.Any)], guard=True)
_register(operator.setitem, operator.setitem, [(ViewType, types.Any, types.Any)], guard=True)


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """Keeps a routine as plain IR. A kernel is optimised once, whole, and for a target of our choosing."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None: ...

    def _optimize_final_module(self) -> None: ...

    def _finalize_final_module(self) -> None:
        self._finalized = True


def routine(function: Callable[P, R]) -> Callable[P, R]:
    """Has Numba compile `function` for each set of argument types. Any other object that it is given is a constant."""

    @cache
    def compiled(kinds: tuple[Any, ...], _family: str) -> Any:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
        flags.error_model = "numpy"
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _Library(target.codegen(), function.__name__)
        result = compiler.compile_extra(typing, target, function, kinds, None, flags, {}, library)
        _routines[result.fndesc.mangled_name] = library._get_module_for_linking()
        return result

    @wraps(function)
    def invoke(*arguments: P.args, **_: P.kwargs) -> R:
        kinds, values = zip(*map(_to_numba, arguments), strict=True)
        result = compiled(tuple(map(types.unliteral, kinds)), family())
        context, signature = cpu_target.target_context, result.signature
        _, value = context.call_internal_no_propagate(builder(), result.fndesc, signature, values)
        return _from_numba(signature.return_type, value)  # type: ignore[no-any-return]

    return inline(invoke)


def link_routines(module: llvm.ModuleRef) -> None:
    """Adds every routine that the module calls, however indirectly."""
    while needed := [f.name for f in module.functions if f.is_declaration and f.name in _routines]:
        for symbol in needed:
            callee = _routines[symbol]
            callee.triple, callee.data_layout = module.triple, module.data_layout  # Numba gave it this machine's.
            module.link_in(callee, preserve=True)
