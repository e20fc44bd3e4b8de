"""Compares the curves of a finished sweep, with paired bootstrap intervals.

python scripts/curves.py SWEEP_DIRECTORY 'guided top-p' 'baseline top-p' ['guided T' 'baseline T' ...]

For each pair it prints how far the first curve lies above the second, on average over the stretch of the
diversity axis that both cover.
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from klts.evaluation import sweeps
from klts.evaluation.summary import MetricAccumulator, compute_interval


class GridPoint(NamedTuple):
    row: dict[str, Any]
    metrics: dict[str, np.ndarray]  # as measured, and then on each resample


Curve = list[GridPoint]


def load_curves(directory: Path, accumulators: list[MetricAccumulator] | None = None) -> dict[str, Curve]:
    resampled = [accumulator.resample() for accumulator in accumulators or sweeps.load_accumulators(directory)]
    curves: dict[str, Curve] = {}
    for row in json.loads((directory / sweeps.RESULTS).read_bytes()):
        curves.setdefault(row["group"], []).append(GridPoint(row, resampled[row["setting_index"]]))
    return curves


def get_positions(curve: Curve, axis: str) -> np.ndarray:
    """[point, resample]. Var-rank is on a log scale, with greedy's 0 at the edge of the plots."""
    values = np.array([point.metrics[axis] for point in curve])
    return np.log10(values + 0.01) if axis == "var_rank" else values


def interpolate_curve(curve: Curve, axis: str, at: np.ndarray, metric: str = "attribution") -> np.ndarray:
    """The curve at the positions `at`, both [point, resample]. Beyond its ends it stays level."""
    xs, ys = get_positions(curve, axis), np.array([point.metrics[metric] for point in curve])
    columns = zip(at.T, xs.T, ys.T, strict=True)
    return np.array([np.interp(points, np.sort(x), y[np.argsort(x)]) for points, x, y in columns]).T


def compute_mean_gap(first: Curve, second: Curve, axis: str) -> np.ndarray:
    xs = get_positions(first, axis), get_positions(second, axis)
    shared = np.linspace(np.maximum(*(x.min(0) for x in xs)), np.minimum(*(x.max(0) for x in xs)), 50)
    return (interpolate_curve(first, axis, shared) - interpolate_curve(second, axis, shared)).mean(0)


def format_with_interval(values: np.ndarray, form: str = "+.3f") -> str:
    low, high = compute_interval(values)
    return f"{values[0]:{form}} ({low:{form}} to {high:{form}})"


if __name__ == "__main__":
    curves, axes = load_curves(Path(sys.argv[1])), ("var_rank", "self_bleu4", "off_top_share")
    print(f"| Attribution at equal | {' | '.join(axes)} |\n|---|---|---|---|")
    for above, below in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        gaps = (format_with_interval(compute_mean_gap(curves[above], curves[below], axis)) for axis in axes)
        print(f"| {above} over {below} | {' | '.join(gaps)} |")
