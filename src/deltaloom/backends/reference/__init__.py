"""The NumPy back end: short, obvious, and the oracle for every kernel."""
