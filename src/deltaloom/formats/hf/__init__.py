"""Folders as transformers saves them: a config, a tokenizer and safetensors."""
