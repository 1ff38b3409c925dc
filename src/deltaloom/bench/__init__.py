"""Times deltaloom on this machine, and llama.cpp beside it."""
