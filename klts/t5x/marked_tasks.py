"""Fits existing tasks, in which negative ids mark the source, for guidance without editing them."""

import importlib
import inspect
from collections.abc import Callable

import seqio
import tensorflow as tf

from klts.t5x.features import WITHOUT_SOURCE
from klts.t5x.preprocessors import Lengths, OutputFeatures, render_prompts, split_marked_source

_NO_LIMIT = 2**20


def trim_source_first(name: str, module: str | None = None, enabled: bool = True) -> str:
    """Changes a registered task, or a mixture's tasks, so that an over-long input loses source.

    Such a task cuts its inputs at the end, where the question often stands, before a feature converter
    sees them. So its own steps are told of no limit, and `split_marked_source` runs after them.
    """
    if module:
        importlib.import_module(module)
    if not enabled:
        return name
    for task in seqio.get_subtasks(seqio.maybe_get_mixture_or_task(name)):
        functions = [getattr(step, "func", step) for step in task.preprocessors]
        is_fit = render_prompts in functions or split_marked_source in functions
        if "inputs" in task.output_features and not (is_fit or WITHOUT_SOURCE in task.output_features):
            task.preprocessors = [*map(_disable_truncation, task.preprocessors), split_marked_source]
    return name


def _disable_truncation(step: Callable) -> Callable:
    if "sequence_length" not in inspect.signature(step).parameters:
        return step

    def run(ds: tf.data.Dataset, output_features: OutputFeatures, sequence_length: Lengths = None) -> tf.data.Dataset:
        # A feature such as `inputs_mask` has to stay as long as the inputs.
        lifted = {name: _NO_LIMIT for name in sequence_length or () if name.startswith("inputs")}
        lengths = sequence_length and {**sequence_length, **lifted}
        return seqio.utils.add_kwargs_to_transform(step, sequence_length=lengths, output_features=output_features)(ds)

    return run
