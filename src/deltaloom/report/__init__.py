"""Reports on a model, as plain data, as text and as a page."""
