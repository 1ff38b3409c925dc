"""Byte-level BPE over a vocabulary that stays in compact arrays."""
