"""A model as plain data: buffers, kernel specs and steps, and all that is derived from them."""
