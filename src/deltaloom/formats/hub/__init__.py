"""Models on the Hugging Face hub. Import these late, as its library is slow to import."""
