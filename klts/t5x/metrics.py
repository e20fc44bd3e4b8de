"""The metrics of `klts evaluate`, for a seqio task's `metric_objs`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import seqio

from klts.compat.output_rows import convert_row
from klts.defaults import DEFAULT_MODEL
from klts.evaluation.scoring import as_scorable, score_examples
from klts.evaluation.summary import METRICS, MetricAccumulator
from klts.judging.model_judge import find_judge
from klts.judging.verdicts import Judge
from klts.storage.record_log import Record
from klts.t5x.preprocessors import OutputFeatures
from klts.t5x.responses import iter_rows

ModelOutput = tuple[np.ndarray, Mapping[str, np.ndarray]]  # the tokens, and the auxiliary values

_load_judge = functools.cache(find_judge)


@dataclasses.dataclass
class SampleMetrics:
    """Attribution, var-rank, self-BLEU4 and the rest, over one decode per example or all of them.

    Responses are judged against the feature `source`, or else against what only the first prompt has. Metrics of ranks
    and temperatures need a guided model; with an unguided one they are left out.

    Args:
      judge: a model by name or directory, or a function of a source and a response. None skips attribution.
    """

    judge: str | Judge | None = DEFAULT_MODEL
    model_output_type = seqio.metrics.ModelOutputType.PREDICTION_WITH_AUX

    def from_model_output(
        self,
        inputs: Iterable[Mapping[str, Any]],
        model_output: ModelOutput,
        features: OutputFeatures,
        target_field_name: str = "targets",
    ) -> "Scores":
        rows = build_rows(inputs, model_output, features, target_field_name)
        examples = [
            as_scorable(record | {"id": i}, f"example {i + 1}")
            for i, row in enumerate(rows)
            for record in convert_row(row, i)
        ]
        unjudged = ((example, None) for example in examples)
        accumulator = MetricAccumulator()
        for example, attribution in (
            unjudged if self.judge is None else score_examples(examples, _load_judge(self.judge))
        ):
            accumulator.add(example, attribution)
        summary = accumulator.summarize()
        return Scores({name: summary[name] for name in METRICS if summary[name] is not None}, build_logged_fields(rows))


@dataclasses.dataclass
class Scores:
    """What `seqio.Evaluator` reads: the figures, and what its loggers write for each example."""

    values: dict[str, float]
    targets_and_inferences: dict[str, Any]

    def compute(self) -> dict[str, float]:
        return self.values


def build_rows(
    examples: Iterable[Mapping[str, Any]], model_output: ModelOutput, features: OutputFeatures, target_name: str
) -> list[Record]:
    return list(iter_rows(examples, *model_output, features["inputs"].vocabulary, features[target_name].vocabulary))


def build_logged_fields(rows: list[Record]) -> dict[str, Any]:
    """Returns the rows by column, as seqio's loggers take them."""
    columns = {name: [row[name] for row in rows] for name in ("inputs", "prediction", "prediction_tokens", "tokens")}
    aux = {name: [row["aux"][name] for row in rows] for name in rows[0]["aux"]}
    return columns | {"targets": [row["inputs"].get("targets_pretokenized", "") for row in rows], "aux_value": aux}
