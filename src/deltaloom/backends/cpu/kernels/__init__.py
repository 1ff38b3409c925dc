"""The kernels. Each takes a constant that selects its variant, then a range of work items, then its operands."""
