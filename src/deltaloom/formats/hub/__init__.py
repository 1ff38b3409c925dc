"""Models on the Hugging Face hub. All but `names` and `cache` import its client, which is slow to load."""
