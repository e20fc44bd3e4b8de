"""Rounds sizes up to a small set, so that few shapes are compiled."""


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def round_up_to_bucket(size: int, buckets_per_octave: int, min_step: int = 32) -> int:
    """Rounds up to one of `buckets_per_octave` sizes between two powers of two, which is a multiple of `min_step`."""
    step = max(min_step, next_power_of_two(size) // (2 * buckets_per_octave))
    return max(-(-size // step), 1) * step
