"""Runs a user's own seqio metrics on each decode, and logs the samples beside them."""

import collections
import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import seqio

from klts.t5x.metrics import ModelOutput, SampleMetrics, Scores, build_logged_fields, build_rows
from klts.t5x.preprocessors import OutputFeatures

_OutputType = seqio.metrics.ModelOutputType


@dataclasses.dataclass
class TaskMetrics:
    """Stands in for a task's `metrics` of predictions, so that one pass of decoding serves them all.

    Args:
      per_decode: calls each of the user's metrics once per decode and averages, not once with lists.
      setting_labels: for a sweep, whose decodes are grouped by setting. They prefix the metrics' names.
    """

    metrics: list[Any]
    per_decode: bool
    setting_labels: Sequence[str] = ("",)
    model_output_type = _OutputType.PREDICTION_WITH_AUX

    def from_model_output(
        self,
        inputs: Iterable[Mapping[str, Any]],
        model_output: ModelOutput,
        features: OutputFeatures,
        target_field_name: str = "targets",
    ) -> Scores:
        examples, (tokens, _) = list(inputs), model_output
        logged = build_logged_fields(build_rows(examples, model_output, features, target_field_name))
        values: dict[str, Any] = {}
        groups = np.array_split(np.arange(tokens.shape[1]), len(self.setting_labels)) if tokens.ndim == 3 else [None]
        logged["response"] = logged["prediction"]
        for metric in self.metrics:
            is_per_decode = self.per_decode and tokens.ndim == 3 and not isinstance(metric, SampleMetrics)
            for label, group in zip(self.setting_labels, groups, strict=True):
                outputs = [_select_decodes(model_output, part) for part in (group if is_per_decode else [group])]  # type: ignore[union-attr]
                results = [_compute(metric, examples, output, features, target_field_name) for output in outputs]
                values |= {label + name: value for name, value in _average([result for result, _ in results]).items()}
                logged |= {} if is_per_decode or label else results[0][1]
        return Scores(values, logged)


def wrap_metrics(name: str, per_decode: bool | None, setting_labels: Sequence[str] = ("",)) -> str:
    """Puts the registered task or mixture `name` under `TaskMetrics`. Metrics of scores stay as they are."""
    for task in seqio.get_subtasks(seqio.maybe_get_mixture_or_task(name)):
        metrics = list(task.metric_objs)
        if any(isinstance(metric, TaskMetrics) for metric in metrics):  # gin calls this at each reference
            continue
        of_predictions = [
            m for m in metrics if m.model_output_type in (_OutputType.PREDICTION, TaskMetrics.model_output_type)
        ]
        if of_predictions or any(setting_labels):
            others = [metric for metric in metrics if metric not in of_predictions]
            vars(task)["metric_objs"] = [*others, TaskMetrics(of_predictions, bool(per_decode), setting_labels)]
    return name


def _select_decodes(model_output: ModelOutput, indices: Any) -> ModelOutput:
    return model_output if indices is None else jax.tree.map(lambda values: values[:, indices], model_output)


def _compute(
    metric: Any, examples: list[Mapping[str, Any]], output: ModelOutput, features: OutputFeatures, target_name: str
) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """Returns the metric's values, and what it would log."""
    has_aux = metric.model_output_type == _OutputType.PREDICTION_WITH_AUX
    result = metric.from_model_output(examples, output if has_aux else output[0], features, target_name)
    if isinstance(result, seqio.metrics.CollectingMetric):
        return result.actual_compute(examples, features, target_name)
    return result.compute(), getattr(result, "targets_and_inferences", None) or {}


def _average(results: list[Mapping[str, Any]]) -> dict[str, Any]:
    """A value that is no number, such as a histogram, is that of the best decode, which is the last."""
    by_name = collections.defaultdict(list)
    for result in results:
        for name, value in result.items():
            by_name[name].append(value.value if isinstance(value, seqio.metrics.Scalar) else value)
    return {
        name: sum(values) / len(values) if len(values) > 1 and isinstance(values[0], numbers.Real) else values[-1]
        for name, values in by_name.items()
    }
