"""The features that klts adds to a task, and the one operation on a source marked by negative ids."""

import tensorflow as tf

# Task features.
WITHOUT_SOURCE = "inputs_without_source"
SIGMA = "default_sigma"
# The model feature that WITHOUT_SOURCE becomes. SIGMA keeps its name.
TOKENS_WITHOUT_SOURCE = "input_tokens_without_source"

Features = dict[str, tf.Tensor]


def split_marked(features: Features, eos_id: int | None, limit: int | None = None) -> Features:
    """Turns inputs `[5, -7, -8, 9, 1]` into `[5, 7, 8, 9, 1]`, and `[5, 9, 1]` without the source.

    Over `limit`, the source loses its end. A source-free input that is there already stays.
    """
    ids = features["inputs"]
    is_source = ids < 0
    if eos_id is not None:
        is_last = tf.range(tf.size(ids)) == tf.size(ids) - 1
        is_source &= ~(is_last & (ids == -eos_id))
    ids = tf.abs(ids)
    without_source = tf.boolean_mask(ids, ~is_source)
    if limit is not None:
        source_capacity = limit - tf.size(without_source)
        message = f"an input is over {limit} tokens even without its source; raise the length of inputs"
        tf.debugging.assert_equal((source_capacity >= 0) | ~tf.reduce_any(is_source), True, message)
        kept = ~is_source | (tf.cumsum(tf.cast(is_source, tf.int32)) <= source_capacity)
        ids, without_source = (
            _truncate(tf.boolean_mask(ids, kept), eos_id, limit),
            _truncate(without_source, eos_id, limit),
        )
    return {WITHOUT_SOURCE: without_source, **features, "inputs": ids}


def _truncate(ids: tf.Tensor, eos_id: int | None, limit: int) -> tf.Tensor:
    """Truncates `ids` to `limit` as seqio does: at the end, before `eos_id`."""
    if eos_id is None:
        return ids[:limit]
    keeps_end = (tf.size(ids) > limit) & tf.reduce_all(ids[-1:] == eos_id)
    return tf.cond(keeps_end, lambda: tf.concat([ids[: limit - 1], ids[-1:]], 0), lambda: ids[:limit])
