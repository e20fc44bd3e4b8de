"""Compares the usable answers of several systems with those of the best plain top-p."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import klts
from klts.evaluation.summary import MetricAccumulator

SAMPLE_COUNT = 4
BASELINES = {f"top-p {top_p}": {"guide": "baseline", "top_p": top_p} for top_p in (0.6, 0.8, 0.95)}

Metrics = dict[str, np.ndarray]  # each metric's value, and then its bootstrap resamples


def compute_metrics(records: list[dict[str, Any]], attributions: Sequence[float | None]) -> Metrics:
    accumulator = MetricAccumulator()
    for record, attribution in zip(records, attributions, strict=True):
        accumulator.add(klts.Example.from_record(record), attribution)
    return accumulator.resample()


def print_usable_table(record_count: int, metrics: dict[str, Metrics], columns: dict[str, dict[str, str]]) -> None:
    """`metrics` is by system. `columns` has further cells, by heading and then by system."""
    best = max(BASELINES, key=lambda name: metrics[name]["usable"][0])
    print(f"| {record_count} records | Usable | Over {best} | F1 | {' | '.join(columns)} |")
    print(f"{'|---' * (4 + len(columns))}|")
    for name, values in metrics.items():
        ratios = values["usable"] / np.maximum(metrics[best]["usable"], 1e-9)
        gain = "{:.2f}x ({:.1f} to {:.1f})".format(ratios[0], *np.percentile(ratios[1:], [2.5, 97.5]))
        cells = [f"{values['usable'][0]:.2f}", gain, f"{values['f1'][0]:.3f}", *(c[name] for c in columns.values())]
        print(f"| {name} | {' | '.join(cells)} |")
