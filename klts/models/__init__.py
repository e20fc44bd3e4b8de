"""Flax transformers, and their Hugging Face checkpoints."""
