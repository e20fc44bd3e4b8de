"""Writes a finished sweep's table, plots and page."""

import base64
import itertools
import json
import logging
from pathlib import Path

from klts.config import SETTING_NAMES
from klts.evaluation import sweeps
from klts.evaluation.summary import METRICS
from klts.report import tables
from klts.storage.files import has_content, lock_output, write_atomically
from klts.storage.manifests import read_manifest
from klts.storage.record_log import Record, RecordLog
from klts.views import html
from klts.views import samples as view

_SHOWN_EXAMPLE_COUNT = 6


def write_report(output: str | Path) -> Path:
    """Writes the table, the plots and the page into the sweep directory `output`, and returns the page's path."""
    directory = Path(output)
    run, rows = read_manifest(directory / sweeps.MANIFEST), json.loads((directory / sweeps.RESULTS).read_bytes())
    metrics = {name: meaning for name, meaning in METRICS.items() if any(row.get(name) is not None for row in rows)}
    with lock_output(directory / sweeps.SAMPLES):
        _write_table(directory / sweeps.TABLE, rows, list(metrics))
        plots = {
            name: _write_plot(directory / file, rows, name) for name, file in sweeps.PLOTS.items() if name in metrics
        }
        samples_per_example = run["num_samples"] * len({row["setting_index"] for row in rows})
        records = RecordLog(directory / sweeps.SAMPLES).iter_records()
        first_records = itertools.islice(records, _SHOWN_EXAMPLE_COUNT * samples_per_example)
        shown_indices = _select_setting_per_group(rows)
        examples = view.group_by_example(r for r in first_records if r["setting_index"] in shown_indices)
        values = {"run": run, "rows": rows, "metrics": metrics, "plots": plots, "examples": examples}
        values |= {"format_number": tables.format_number, "best": sweeps.describe_best_setting(rows)}
        write_atomically(
            directory / sweeps.REPORT, [html.render_template("sweep", title="klts sweep", **values).encode()]
        )
    return directory / sweeps.REPORT


def _write_table(path: Path, rows: list[Record], metrics: list[str]) -> None:
    bounds = {f"{name}_{end}": (name, i) for name in metrics for i, end in enumerate(("low", "high"))}
    flat = [row | {k: row["intervals"].get(name, [None] * 2)[i] for k, (name, i) in bounds.items()} for row in rows]
    content = list(tables.encode_csv(["group", *SETTING_NAMES, *metrics, *bounds], flat))
    if not path.exists():
        write_atomically(path, content)
    elif not has_content(path, content):
        logging.getLogger("klts").warning(f"{path} was edited, so it is left as it is; delete it to get a new one")


def _write_plot(stem: Path, rows: list[Record], metric: str) -> str:
    """Writes each format, and returns the PNG in base64."""
    from klts.report import plots  # importing klts's public names must not load matplotlib

    images = plots.encode_figure(plots.plot_trade_off(rows, metric), sweeps.PLOT_FORMATS)
    for kind, image in images.items():
        write_atomically(stem.with_suffix(f".{kind}"), [image])
    return base64.b64encode(images["png"]).decode()


def _select_setting_per_group(rows: list[Record]) -> set[int]:
    groups = [list(group) for _, group in itertools.groupby(rows, key=lambda row: row["group"])]
    return {group[len(group) * 2 // 3]["setting_index"] for group in groups}
