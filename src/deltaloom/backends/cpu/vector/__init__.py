"""The vector layer: all that kernels know of LLVM and of the instruction set.

Kernels are written in two kinds of function, which call each other freely:

- A `@routine` is compiled by Numba, and has loops and branches that run.
- An `@inline` function is an intrinsic. Python runs it while compiling, so its loops unroll and its branches vanish.

Both compute with `Tile`s, which live in registers and broadcast as in NumPy, and reach memory through typed `View`s.
Float arithmetic is exactly as written: nothing is reassociated or contracted.
"""
