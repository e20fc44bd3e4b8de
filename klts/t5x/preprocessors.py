"""seqio preprocessors that give a task `inputs_without_source`, and that train a model to do without."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from klts.config import LIMITS, validate_integer
from klts.errors import KltsError, make_unknown_name_error
from klts.judging.claims import get_question
from klts.t5x.features import SIGMA, WITHOUT_SOURCE, Features, split_marked
from klts.t5x.guidance import DEFAULT_SIGMA
from klts.t5x.vocabulary import SeqioVocabulary
from klts.text.examples import Example
from klts.text.fields import FIELDS
from klts.text.prompts import PromptBuilder
from klts.text.templates import Style, Template, find_template
from klts.text.values import to_json_value
from klts.training.config import check_source_dropout

OutputFeatures = Mapping[str, seqio.Feature]
Lengths = Mapping[str, int] | None

MAX_INPUT_TOKENS = 512

# What `render_prompts` adds: each feature's type and shape.
_RENDERED = {
    "inputs": (tf.int32, [None]),
    WITHOUT_SOURCE: (tf.int32, [None]),
    "targets": (tf.int32, [None]),
    "inputs_pretokenized": (tf.string, []),
    f"{WITHOUT_SOURCE}_pretokenized": (tf.string, []),
    "targets_pretokenized": (tf.string, []),
    "id": (tf.string, []),
    "source": (tf.string, []),
    "query": (tf.string, []),
    "references": (tf.string, []),  # a JSON list
    "source_tokens_dropped": (tf.int32, []),
    SIGMA: (tf.float32, []),
}


def create_prompt_builder(
    feature: seqio.Feature, max_tokens: int, template: str | Path | Template | None, style: Style
) -> PromptBuilder:
    """Returns the `PromptBuilder` of `klts generate`, on a seqio feature's vocabulary."""
    if style not in ("instruction", "completion"):
        raise make_unknown_name_error("style", style, ["instruction", "completion"])
    max_tokens = validate_integer("max_input_tokens", max_tokens, *LIMITS["max_input_tokens"])
    return PromptBuilder(
        SeqioVocabulary(feature.vocabulary, feature.add_eos),
        style,
        max_tokens,
        find_template(template) if template else None,
    )


def render_prompts(
    ds: tf.data.Dataset,
    output_features: OutputFeatures,
    sequence_length: Lengths = None,
    *,
    template: str | Path | Template | None = None,
    style: Style = "instruction",
) -> tf.data.Dataset:
    """Renders, tokenizes and truncates both prompts, as `klts generate` does, and tokenizes the targets.

    It reads the fields of a klts record (`source`, `query`, `history`, `reference` and so on) from string
    features of those names, or all of them as JSON from a feature named `record`.
    """
    lengths, targets = sequence_length or {}, output_features["targets"]
    prompt_builder = create_prompt_builder(
        output_features["inputs"], lengths.get("inputs", MAX_INPUT_TOKENS), template, style
    )
    names = [name for name in ("record", *FIELDS) if name in ds.element_spec]
    if not {"record", "source", "prompt"} & set(names):
        raise KltsError(f"render_prompts needs a feature named source; the task has {', '.join(ds.element_spec)}")

    def render(*values: Any) -> list[Any]:
        record = dict(zip(names, values, strict=True))
        example = Example.from_record(
            json.loads(to_json_value(record["record"], is_text=True)) if "record" in record else record
        )
        prompt, reference = prompt_builder.build(example), next(iter(example.references), "")
        target_ids = list(targets.vocabulary.encode(reference))
        if "targets" in lengths:
            target_ids = target_ids[: lengths["targets"] - targets.add_eos]
        target_ids += [targets.vocabulary.eos_id] * targets.add_eos
        return [
            *(np.array(ids, np.int32) for ids in (prompt.ids, prompt.ids_without_source, target_ids)),
            prompt.text,
            prompt.text_without_source,
            reference,
            "" if example.id is None else str(example.id),
            example.evidence_text,
            example.get_text("query") or get_question(example),
            json.dumps(example.references, ensure_ascii=False),
            np.int32(prompt.source_tokens_dropped),
            np.float32(prompt.template.sigma if prompt.template else DEFAULT_SIGMA),
        ]

    def add_rendered(features: Features) -> Features:
        types, shapes = zip(*_RENDERED.values(), strict=True)
        # Stateless, or T5X could not checkpoint its position in the data.
        values = tf.numpy_function(render, [features[name] for name in names], types, stateful=False)
        rendered = {name: tf.ensure_shape(x, shape) for name, x, shape in zip(_RENDERED, values, shapes, strict=True)}
        return {name: value for name, value in features.items() if name != "record"} | rendered

    return ds.map(add_rendered)


def split_marked_source(
    ds: tf.data.Dataset, output_features: OutputFeatures, sequence_length: Lengths = None
) -> tf.data.Dataset:
    """For tokenized `inputs` in which negative ids mark the source. It must come before any truncation."""
    feature = output_features["inputs"]
    eos_id = feature.vocabulary.eos_id if feature.add_eos else None
    limit = (sequence_length or {}).get("inputs")
    return ds.map(functools.partial(split_marked, eos_id=eos_id, limit=limit))


def drop_source(ds: tf.data.Dataset, *, rate: float) -> tf.data.Dataset:
    """Source dropout: a fraction of the examples, sampled with the task's seed, get their source-free input."""
    check_source_dropout(rate)
    if WITHOUT_SOURCE not in ds.element_spec:
        raise KltsError("drop_source must come after render_prompts or split_marked_source")

    @seqio.map_over_dataset(num_seeds=1)
    def drop(features: Features, seed: tf.Tensor) -> Features:
        dropped = tf.random.stateless_uniform([], seed) < rate
        swapped = dict(features)
        for ending in ("", "_pretokenized"):
            if WITHOUT_SOURCE + ending in features:
                pair = features[WITHOUT_SOURCE + ending], features["inputs" + ending]
                swapped["inputs" + ending] = tf.cond(dropped, lambda p=pair: p[0], lambda p=pair: p[1])
        return swapped

    return drop(ds)
