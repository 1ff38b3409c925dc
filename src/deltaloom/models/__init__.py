"""A model's spec to a plan. Nothing here knows a back end or a file format."""
