"""T5X and seqio. No other directory imports them or TensorFlow, and only `models` here needs T5X itself."""
