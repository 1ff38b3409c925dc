"""Files to a spec, named tensors and a tokenizer. Every checkpoint quirk ends here."""
