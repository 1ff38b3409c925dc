"""What PEFT calls a LoRA adapter's settings and modules."""
