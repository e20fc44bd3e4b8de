"""Plots what source dropout changes, from a sweep of each of two fine-tuned models.

python scripts/source_dropout.py SWEEP_WITHOUT SWEEP_WITH docs/figures/source_dropout.png
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from klts.evaluation import sweeps
from klts.report.plots import draw_curves
from klts.storage.record_log import RecordLog

figure = Figure(figsize=(12, 3.6), dpi=110, layout="constrained")
histogram, *panels = figure.subplots(1, 3)
panels[1].sharey(panels[0])
for name, directory, panel in zip(
    ("no source dropout", "source dropout"), map(Path, sys.argv[1:3]), panels, strict=True
):
    rows = json.loads((directory / sweeps.RESULTS).read_bytes())
    least_guided = max((row for row in rows if row["guide"] == "kl"), key=lambda row: float(row["sigma"]))
    records = RecordLog(directory / sweeps.SAMPLES).iter_records()
    kl = np.array([x for r in records if r["setting_index"] == least_guided["setting_index"] for x in r["kl"]])
    print(f"{name}: KL quartiles {np.quantile(kl, [0.25, 0.5, 0.75]).round(2)}, {np.mean(kl > 3):.0%} above 3")
    edges = np.geomspace(1e-3, 30, 28)
    histogram.stairs(np.histogram(kl.clip(edges[0], edges[-1]), edges)[0] / len(kl), edges, label=name, linewidth=2)
    draw_curves(panel, rows, "var_rank")
    panel.set_title(name)
histogram.set(xscale="log", xlabel="KL per token, nats", ylabel="share of tokens")
histogram.spines[["top", "right"]].set_visible(False)
histogram.legend(frameon=False, loc="upper left")
figure.savefig(sys.argv[3])
