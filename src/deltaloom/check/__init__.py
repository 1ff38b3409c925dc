"""Whether a model file is whole, and whether this machine computes it right."""
