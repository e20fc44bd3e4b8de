"""Builds T5X's output rows with all that `klts evaluate` and `klts view` read."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from klts.storage.record_log import Record
from klts.t5x.features import SIGMA, WITHOUT_SOURCE
from klts.t5x.guidance import Guidance
from klts.t5x.vocabulary import SeqioVocabulary

_COPIED_FEATURES = ("id", "source", "query", "references", "source_tokens_dropped", SIGMA)


class FullArrayEncoder(seqio.TensorAndNumpyEncoder):
    """seqio's encoder replaces an array of over 32 values with a summary string. This one writes every value."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, max_ndarray_size=np.inf)


def write_responses(
    path: str, inferences: Any, task_ds: tf.data.Dataset, mode: str, vocabulary: seqio.Vocabulary, *, guidance: Guidance
) -> None:
    """A `write_fn` for T5X's infer.py in the mode `predict_with_aux`. `guidance` becomes each row's `settings`."""
    with tf.io.gfile.GFile(path, "w") as file:
        for row in iter_rows(task_ds.as_numpy_iterator(), inferences[0], inferences[1], vocabulary, vocabulary):
            file.write(json.dumps(row | {"settings": guidance.record()}, cls=FullArrayEncoder) + "\n")


def iter_rows(
    examples: Iterable[Mapping[str, Any]],
    predictions: Any,
    aux: Mapping[str, Any],
    input_vocabulary: seqio.Vocabulary,
    output_vocabulary: seqio.Vocabulary,
) -> Iterator[Record]:
    """Yields a row in infer.py's layout for each of a task's `examples`. Several decodes make lists, best last."""
    vocabulary = SeqioVocabulary(output_vocabulary)
    for index, example in enumerate(examples):
        ids = np.asarray(predictions[index])
        decodes = [vocabulary.strip_padding(decode) for decode in np.atleast_2d(ids).tolist()]
        fields: Record = {"prediction": list(map(vocabulary.decode, decodes))}
        fields |= {"prediction_tokens": decodes if ids.ndim == 1 else ids.tolist()}
        fields |= {"tokens": list(map(vocabulary.decode_incrementally, decodes))}
        yield {
            "inputs": _describe_example(example, input_vocabulary, output_vocabulary),
            **{name: values[0] if ids.ndim == 1 else values for name, values in fields.items()},
            "aux": {name: np.asarray(values[index]).tolist() for name, values in aux.items()},
        }


def _describe_example(
    example: Mapping[str, Any], input_vocabulary: seqio.Vocabulary, output_vocabulary: seqio.Vocabulary
) -> Record:
    """Returns the example's texts. A task that marks its source by ids has none, so those are decoded."""
    values = {k: np.asarray(v).tolist() for k, v in example.items() if k in _COPIED_FEATURES or "_pretokenized" in k}
    texts = {name: v.decode("utf-8", "replace") if isinstance(v, bytes) else v for name, v in values.items()}
    if f"{WITHOUT_SOURCE}_pretokenized" not in texts:
        ids = np.asarray(example["inputs"])
        for name, part in [("inputs", np.abs(ids)), (WITHOUT_SOURCE, example.get(WITHOUT_SOURCE, ids[ids >= 0]))]:
            texts[f"{name}_pretokenized"] = SeqioVocabulary(input_vocabulary).decode(np.asarray(part).tolist())
    if "targets" in example and "targets_pretokenized" not in texts:
        texts["targets_pretokenized"] = SeqioVocabulary(output_vocabulary).decode(np.abs(example["targets"]).tolist())
    return texts
