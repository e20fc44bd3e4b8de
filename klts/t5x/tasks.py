"""Ready seqio tasks: a file of klts records, QReCC and XL-Sum. Each function registers one and names it."""

import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import seqio
import tensorflow as tf

from klts.defaults import DEFAULT_MODEL
from klts.errors import KltsError
from klts.judging.verdicts import Judge
from klts.models.t5 import DEFAULT_INPUT_TOKENS
from klts.t5x.metrics import SampleMetrics
from klts.t5x.preprocessors import MAX_INPUT_TOKENS, create_prompt_builder, drop_source, render_prompts
from klts.text.datasets import read_qrecc, read_xlsum
from klts.text.examples import Example
from klts.text.files import is_directory, read_examples
from klts.text.templates import Style

Reader = Callable[[], Iterable[Example]]


def examples_task(
    name: str,
    splits: Mapping[str, Reader],
    vocabulary: seqio.Vocabulary,
    *,
    template: str | None = None,
    style: Style = "instruction",
    source_dropout: float = 0.0,
    judge: str | Judge | None = DEFAULT_MODEL,
) -> str:
    """Registers a task over examples, in place of any of that name: gin calls anew at each reference.

    A split is read when it is first used, and then held in memory. `source_dropout` applies to every split,
    so evaluate on a second task that has none.
    """

    @functools.cache
    def records(split: str) -> tf.Tensor:
        lines = [json.dumps(example.record(), ensure_ascii=False, default=str) for example in splits[split]()]
        if not lines:
            raise KltsError(f"task {name} has no examples in its {split} split")
        return tf.constant(lines)

    def dataset(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        ds = tf.data.Dataset.from_tensor_slices({"record": records(split)})
        return ds.shuffle(len(ds), seed) if shuffle_files else ds

    steps = [functools.partial(render_prompts, template=template, style=style)]
    if source_dropout:
        steps.append(functools.partial(drop_source, rate=source_dropout))
    seqio.TaskRegistry.remove(name)
    seqio.TaskRegistry.add(
        name,
        source=seqio.FunctionDataSource(dataset, splits=list(splits)),
        output_features=_build_features(vocabulary, style),
        preprocessors=steps,
        metric_objs=[SampleMetrics(judge)],
    )
    return name


def _build_features(vocabulary: seqio.Vocabulary, style: Style) -> dict[str, seqio.Feature]:
    # A language model continues its prompt, which must not look finished.
    inputs = seqio.Feature(vocabulary, add_eos=style == "instruction")
    return {"inputs": inputs, "targets": seqio.Feature(vocabulary)}


def records_task(
    path: str,
    model: Any,
    *,
    template: str | None = None,
    style: Style | None = None,
    max_input_tokens: int = MAX_INPUT_TOKENS,
    judge: str | Judge | None = DEFAULT_MODEL,
    label: Any = "records",
) -> str:
    """A file that `klts generate` reads, as the split `test`, with the prompts for a T5X model's kind.

    T5X names its output after the task, and skips output that exists. So the name, `klts_<label>`, should
    differ between runs that share a directory.
    """
    style, vocabulary = style or _get_style(model), model.output_vocabulary
    prompt_builder = create_prompt_builder(
        _build_features(vocabulary, style)["inputs"], max_input_tokens, template, style
    )
    examples = list(read_examples(os.path.expanduser(path)))
    for example in examples:  # here, since TensorFlow would bury the message
        prompt_builder.validate(example)
    name = "klts_" + re.sub(r"\W", "_", getattr(label, "__name__", str(label)), flags=re.ASCII)
    return examples_task(name, {"test": lambda: examples}, vocabulary, template=template, style=style, judge=judge)


def fit_input_length(path: str, model: Any, template: str | None = None) -> int:
    """Returns the default MAX_INPUT_TOKENS, which truncates the records in `path` as `klts generate` does.

    T5X pads every batch to this length, so it exceeds `MAX_INPUT_TOKENS` only as far as the longest prompt needs.
    """
    if _get_style(model) != "instruction":
        return MAX_INPUT_TOKENS
    feature = _build_features(model.output_vocabulary, "instruction")["inputs"]
    prompt_builder, length = (
        create_prompt_builder(feature, DEFAULT_INPUT_TOKENS, template, "instruction"),
        MAX_INPUT_TOKENS,
    )
    for prompt in map(prompt_builder.build, read_examples(os.path.expanduser(path))):
        if prompt.source_tokens_dropped or prompt.history_turns_dropped:
            return DEFAULT_INPUT_TOKENS
        length = max(length, len(prompt.ids))
    return length


def _get_style(model: Any) -> Style:
    return "instruction" if hasattr(model.module, "encode") else "completion"


def keeps_all_decodes(num_decodes: int | None) -> bool:
    """For gin, which has no expressions: like `klts generate`, a run over records keeps every sample."""
    return num_decodes is not None and num_decodes != 1


def qrecc_task(
    files: Mapping[str, str], passages: str, vocabulary: seqio.Vocabulary, name: str = "qrecc", **options: Any
) -> str:
    """QReCC, from each split's file and the passage collection. `options` are those of `examples_task`."""

    def read(split: str) -> list[Example]:
        examples, dropped = read_qrecc(files[split], passages)
        logging.info("QReCC %s: %d examples kept; dropped by filter: %s", split, len(examples), dropped)
        return examples

    return examples_task(name, {split: functools.partial(read, split) for split in files}, vocabulary, **options)


def xlsum_task(
    folder: str,
    vocabulary: seqio.Vocabulary,
    language: str | None = None,
    name: str = "xlsum",
    **options: Any,
) -> str:
    """XL-Sum, in one language or all, from a directory of `LANGUAGE_SPLIT.jsonl` files."""
    if not is_directory(folder):
        raise KltsError(f"XL-Sum: {folder} is not a directory")
    endings = {"train": "train", "validation": "val", "test": "test"}
    splits = {split: functools.partial(read_xlsum, folder, language, end) for split, end in endings.items()}
    return examples_task(name, splits, vocabulary, **options)
