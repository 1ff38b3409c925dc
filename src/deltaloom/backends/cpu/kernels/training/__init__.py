"""The kernels that only training runs. Each is compiled when a plan first needs it."""
