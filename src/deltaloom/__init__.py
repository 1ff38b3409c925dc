"""deltaloom runs hybrid Gated DeltaNet language models."""
