"""Atomics, waiting, and a thread's floating-point mode.

Every atomic is sequentially consistent, so what a thread wrote before one is there for whoever reads its word. That
holds on processors that reorder plain loads and stores, as ARM's do.
"""

from llvmlite import ir

from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.target import family
from deltaloom.backends.cpu.vector.values import (
    BOOL,
    I32,
    I64,
    U8,
    Element,
    Index,
    Number,
    Tile,
    View,
    as_tile,
    builder,
    call,
)
from deltaloom.machine import CLOCK, CLOCK_ARGUMENTS, NAP

SPINS = 4000  # About 100 us: longer than a stage's stragglers in decode, and far shorter than a time slice.


def _word(value: Index) -> ir.Value:
    return as_tile(value, I64).rows[0]


@inline
def atomic_load(words: View, at: Index) -> Number:
    return Tile(I64, 1, (builder().load_atomic((words + at).address(), "seq_cst", 8),))


@inline
def atomic_swap(words: View, at: Index, value: Index) -> Number:
    return Tile(I64, 1, (builder().atomic_rmw("xchg", (words + at).address(), _word(value), "seq_cst"),))


@inline
def atomic_add(words: View, at: Index, amount: Index) -> Number:
    """Returns the sum."""
    return Tile(I64, 1, (builder().atomic_rmw("add", (words + at).address(), _word(amount), "seq_cst"),)) + amount


@inline
def atomic_replace(words: View, at: Index, expected: Index, value: Index) -> Number:
    """Stores the value if the word is as expected, and says whether it was."""
    result = builder().cmpxchg((words + at).address(), _word(expected), _word(value), "seq_cst")
    return Tile(BOOL, 1, (builder().extract_value(result, 1),))


@inline
def relax() -> None:
    """One turn of a spin loop."""
    if family() == "x86_64":
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif family() == "aarch64":  # Its hint for this, `yield`, takes no time on most cores.
        call("llvm.aarch64.isb", ir.VoidType(), I32.llvm()(15))


@inline
def nap() -> None:
    """Sleeps for as short a time as the system offers."""
    call(NAP, ir.VoidType(), I32.llvm()(1))


@inline
def stamp(words: View) -> None:
    """Stores a monotonic clock's time in two words, whose units `machine.clock_units` gives."""
    call(CLOCK, I32.llvm(), *map(I32.llvm(), CLOCK_ARGUMENTS), words.pointer)


@routine
def await_value(words: View, at: int, value: int) -> None:
    """Waits for another thread to store a value. If that is slow to come, the thread may be waiting for our core."""
    spins = 0
    while atomic_load(words, at) != value:
        spins += 1
        if spins < SPINS:
            relax()
        else:
            nap()


@inline
def acquire(lock: Index) -> None:
    """Sleeps on one of CPython's native locks, which exist on every system and need no GIL."""
    call("PyThread_acquire_lock", I32.llvm(), _word(lock), I32.llvm()(1))


@inline
def release(lock: Index) -> None:
    call("PyThread_release_lock", ir.VoidType(), _word(lock))


@inline
def address_of(view: View) -> Tile:
    return Tile(I64, 1, (builder().ptrtoint(view.pointer, I64.llvm()),))


@inline
def view_at(address: Index, element: Element) -> View:
    return View(element, builder().inttoptr(_word(address), U8.llvm().as_pointer()))


@inline
def call_kernel(address: Index, arguments: Index, start: Index, stop: Index, scratch: Index) -> None:
    values = [_word(value) for value in (arguments, start, stop, scratch)]
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder().call(builder().inttoptr(_word(address), signature.as_pointer()), values)


@inline
def pack_arguments(words: View, *arguments: View | Tile | int) -> None:
    """For `call_kernel`, as `native.Function.pack` does."""
    fields = ((address_of(each), *each.strides) if isinstance(each, View) else (each,) for each in arguments)
    for at, word in enumerate(word for field in fields for word in field):
        words[at] = word


@inline
def flush_denormals() -> Tile:
    """Has this thread round to nearest and treat denormals, which are slow, as zero. Returns the mode before."""
    before = as_tile(0, I64)
    if family() == "x86_64":
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), cell := builder().alloca(I32.llvm()))
        before = Tile(I32, 1, (builder().load(cell),))
    elif family() == "aarch64":
        before = Tile(I64, 1, (call("llvm.aarch64.get.fpcr", I64.llvm()),))
    set_float_mode(0x9FC0 if family() == "x86_64" else 1 << 24)
    return before


@inline
def set_float_mode(mode: Index) -> None:
    if family() == "x86_64":
        builder().store(as_tile(mode, I32).rows[0], cell := builder().alloca(I32.llvm()))
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), cell)
    elif family() == "aarch64":
        call("llvm.aarch64.set.fpcr", ir.VoidType(), _word(mode))
