"""Reports on a model, as plain data and as text."""
