"""Trade-off curves."""

import io
import itertools
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

AXIS_LABELS = {
    "var_rank": "var-rank (more diverse →)",
    "self_bleu4": "self-BLEU4 (← more diverse)",
    "prompt_self_bleu4": "self-BLEU4 within a prompt (← more diverse)",
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#56b4e9", "#cc79a7", "#e69f00", "#000000")
_LABEL_OFFSETS = [(x, y) for y in (3, -3, 12, -12) for x in (3, -3)]  # in points


def plot_trade_off(rows: list[dict[str, Any]], metric: str) -> Figure:
    figure = Figure(figsize=(6.4, 4.4), dpi=130, layout="constrained")
    draw_curves(figure.add_subplot(), rows, metric)
    _label_points(figure, rows, metric)
    return figure


def encode_figure(figure: Figure, formats: Iterable[str]) -> dict[str, bytes]:
    images = {kind: io.BytesIO() for kind in formats}
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):  # publishers refuse Type 3 fonts
        for kind, image in images.items():
            figure.savefig(image, format=kind)
    return {kind: image.getvalue() for kind, image in images.items()}


def _label_points(figure: Figure, rows: list[dict[str, Any]], metric: str) -> None:
    """Puts each label on a side where it covers no other label, point or curve, and omits it if there is none."""
    axes, known = figure.axes[0], [row for row in rows if row[metric] is not None and row["attribution"] is not None]
    colours = dict(zip(dict.fromkeys(row["group"] for row in known), itertools.cycle(_COLOURS)))
    figure.draw_without_rendering()
    points = [(row[metric], row["attribution"]) for row in known]
    occupied = [Bbox([centre, centre]).padded(3) for centre in map(axes.transData.transform, points)]
    occupied += [legend.get_window_extent() for legend in filter(None, [axes.get_legend()])]
    curves = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    for row, point in zip(known, points, strict=True):
        text = row["label"].replace("top_", "").replace("sigma", "\N{GREEK SMALL LETTER SIGMA}")
        style: dict = {
            "textcoords": "offset points",
            "fontsize": 7.5,
            "color": colours[row["group"]],
            "parse_math": False,
        }
        for x, y in _LABEL_OFFSETS:
            sides: dict = {"ha": "left" if x > 0 else "right", "va": "bottom" if y > 0 else "top"}
            label = axes.annotate(text.replace("temperature", "T"), point, (x, y), in_layout=False, **style, **sides)
            box = label.get_window_extent()
            is_covered = box.count_overlaps(occupied) or any(path.intersects_bbox(box, False) for path in curves)
            if not is_covered and axes.bbox.count_contains(box.corners()) == 4:
                occupied.append(box)
                break
            label.remove()


def draw_curves(axes: Axes, rows: list[dict[str, Any]], metric: str, score: str = "attribution") -> None:
    """`score` against `metric` for each group of a sweep's rows, with intervals on both axes."""
    known = [row for row in rows if row[metric] is not None and row[score] is not None]
    groups = dict.fromkeys(row["group"] for row in known)
    for group, colour, marker in zip(groups, itertools.cycle(_COLOURS), itertools.cycle("os^Dv")):
        points = sorted((row for row in known if row["group"] == group), key=lambda row: row[metric])
        x, y = (np.array([row[name] for row in points]) for name in (metric, score))
        x_range, y_range = (np.array([row["intervals"][name] for row in points]).T for name in (metric, score))
        axes.hlines(y, *x_range, color=colour, alpha=0.25, linewidth=1)
        axes.vlines(x, *y_range, color=colour, alpha=0.25, linewidth=1)
        style = "--" if all(row["guide"] == "baseline" for row in points) else "-"
        axes.plot(x, y, style, color=colour, marker=marker, markersize=4, label=group.replace("$", r"\$"))
    if metric == "var_rank":
        # Logarithmic, but for a short linear range at the left, so that greedy decoding's 0 can be shown.
        axes.set_xscale("symlog", linthresh=0.01, linscale=0.5)
        axes.set_xlim(left=-0.003)
    axes.set(xlabel=AXIS_LABELS[metric], ylabel=score.replace("_", " "))
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    if known:
        axes.legend(frameon=False, fontsize=9, loc="lower left" if metric == "var_rank" else "lower right")
