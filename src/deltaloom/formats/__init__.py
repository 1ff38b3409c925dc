"""Files to a spec, named tensors and a tokenizer. Every checkpoint quirk ends here.

`checkpoint.py` opens a model. `locate.py` finds it, with `hub/`; `gguf/` or `hf/` reads its container; and
`canonical.py` renames its tensors by the tables in `architectures.py`.
"""
