"""Samples as coloured tokens, and as HTML."""
