"""The CPU back end: Numba kernels over a small vector layer, run from a tape by a standing team of threads."""
