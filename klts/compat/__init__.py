"""T5X's function signatures and checkpoint format, with no T5X import."""
