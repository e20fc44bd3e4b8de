"""Feature converters that carry the source-free input beside the base converter's features."""

from collections.abc import Callable, Mapping
from typing import Any

import seqio
import tensorflow as tf

from klts.errors import KltsError
from klts.t5x.features import SIGMA, TOKENS_WITHOUT_SOURCE, WITHOUT_SOURCE, Features, split_marked

Lengths = Mapping[str, int]


class GuidedFeatureConverter(seqio.FeatureConverter):
    """Adds `input_tokens_without_source` to the features of the converter that `base` builds.

    It comes from the task's `inputs_without_source`, or else from `inputs` less its negative ids. Packed
    batches are for training, and get the base converter's features alone.

    Args:
      base: a converter class. It gets `pack` and any further keywords.
      eos_id: the end token, which never counts as source.
      measure: what to do when the feature lengths leave out `inputs_without_source`. If true, read the
        data once to find the longest; if false, as an endless data set needs, use the length of `inputs`.
      require_source: refuses a task in which no example marks a source, which guidance would not change.
    """

    def __init__(
        self,
        base: Callable[..., seqio.FeatureConverter],
        *,
        pack: bool = True,
        eos_id: int | None = 1,
        measure: bool = False,
        require_source: bool = False,
        **kwargs: Any,
    ) -> None:
        self._base, self._eos_id, self._measure = base(pack=pack, **kwargs), eos_id, measure
        self._require_source = require_source
        self.TASK_FEATURES = dict(self._base.TASK_FEATURES)
        self.MODEL_FEATURES = dict(self._base.MODEL_FEATURES)
        self.PACKING_FEATURE_DTYPES = self._base.PACKING_FEATURE_DTYPES
        if not pack:
            self.TASK_FEATURES[WITHOUT_SOURCE] = self.FeatureSpec(tf.int32)
            self.MODEL_FEATURES[TOKENS_WITHOUT_SOURCE] = self.FeatureSpec(tf.int32)
        super().__init__(pack=pack, bos_id=self._base.bos_id)

    def __call__(self, ds: tf.data.Dataset, task_feature_lengths: Lengths) -> tf.data.Dataset:
        # The base converter checks its own features, and the added ones are checked where they are padded.
        return self._convert_features(ds, task_feature_lengths)

    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        task_lengths = task_feature_lengths
        lengths = dict(self._base.get_model_feature_lengths(_select_base_features(task_lengths)))
        if not self.pack and "inputs" in task_lengths:
            lengths[TOKENS_WITHOUT_SOURCE] = task_lengths.get(WITHOUT_SOURCE, task_lengths["inputs"])
        return lengths

    def _convert_features(self, ds: tf.data.Dataset, task_feature_lengths: Lengths) -> tf.data.Dataset:
        task_lengths = task_feature_lengths
        if "inputs" not in task_lengths:  # a plain language-modelling task
            return self._base(ds, task_lengths)
        ds = ds.map(lambda features: split_marked(features, self._eos_id, task_lengths["inputs"]))
        converted = self._base(
            ds.map(lambda features: _select_base_features(features)), _select_base_features(task_lengths)
        )
        if self.pack:
            return converted
        # A file of records, which has a default sigma, may have only empty sources.
        if self._require_source and SIGMA not in ds.element_spec and not list(ds.filter(_has_source).take(1)):
            advice = f"mark it with negative ids, add the feature {WITHOUT_SOURCE}, or set decoding_fn to baseline"
            raise KltsError(f"no example of this task marks a source, so guidance would change nothing; {advice}")
        length = task_lengths.get(WITHOUT_SOURCE) or (_find_max_length(ds) if self._measure else task_lengths["inputs"])
        added = ds.map(lambda features: _build_added_features(features, length))
        return tf.data.Dataset.zip((converted, added)).map(lambda base, extra: base | extra)


class GuidedEncDecFeatureConverter(GuidedFeatureConverter):
    """For encoder-decoder models."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(seqio.EncDecFeatureConverter, **kwargs)


class GuidedDecoderFeatureConverter(GuidedFeatureConverter):
    """For decoder-only models."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(seqio.DecoderFeatureConverter, **kwargs)


def _select_base_features(by_feature: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_feature.items() if name not in (WITHOUT_SOURCE, SIGMA)}


def _has_source(features: Features) -> tf.Tensor:
    inputs, without_source = features["inputs"], tf.cast(features[WITHOUT_SOURCE], features["inputs"].dtype)
    size = tf.minimum(tf.size(inputs), tf.size(without_source))
    return (tf.size(inputs) != tf.size(without_source)) | tf.reduce_any(inputs[:size] != without_source[:size])


def _find_max_length(ds: tf.data.Dataset) -> int:
    return int(ds.reduce(1, lambda length, features: tf.maximum(length, tf.size(features[WITHOUT_SOURCE]))))


def _build_added_features(features: Features, length: int) -> Features:
    tokens = features[WITHOUT_SOURCE]
    message = f"an input is over {length} tokens without its source; raise the length of {WITHOUT_SOURCE}"
    # Without the dependency, the padding may fail first, with an error that names no cause.
    with tf.control_dependencies([tf.debugging.assert_less_equal(tf.size(tokens), length, message)]):
        padded = tf.ensure_shape(tf.pad(tokens, [[0, length - tf.size(tokens)]]), [length])
    return {TOKENS_WITHOUT_SOURCE: padded, **({SIGMA: features[SIGMA]} if SIGMA in features else {})}
