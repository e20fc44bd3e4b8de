"""Renders samples, metrics and histograms for a terminal. User text is built as `Text`, which has no markup."""

import itertools
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from klts.evaluation.calibration import HISTOGRAM_EDGES, Calibration
from klts.evaluation.summary import METRICS
from klts.report.tables import format_number
from klts.storage.record_log import Record
from klts.text.escaping import escape_controls
from klts.text.examples import Example
from klts.views import samples as view
from klts.views.samples import ExampleView


def render_legend() -> Text:
    swatches = [(f" {label} ", f"#111111 on {view.get_colour(ratio)}") for label, ratio in view.LEGEND.items()]
    return Text.assemble(f"{view.LEGEND_TITLE}\n", *swatches, (f"\n{view.LEGEND_NOTE}", "dim"))


def iter_rendered_examples(records: Iterable[Record]) -> Iterator[RenderableType]:
    """Renders each run of one example's records, in flat memory."""
    groups = itertools.groupby(records, lambda record: Example.from_record(record).compute_digest())
    return (render_samples(group) for _, group in groups)


def render_samples(records: Iterable[Record]) -> RenderableType:
    return Group(*map(_render_example, view.group_by_example(records)))


def render_summary(metrics: Record, heading: str = "") -> RenderableType:
    if "by_setting" in metrics:
        return Group(*(render_summary(part, f"{label}: ") for label, part in metrics["by_setting"].items()))
    title = Text(f"{escape_controls(heading)}{metrics['samples']:,} samples of {metrics['examples']:,} examples")
    table = Table("metric", "value", "95% interval", "meaning", title=title, box=box.SIMPLE)
    for name, interval in metrics["intervals"].items():
        table.add_row(name, format_number(metrics[name]), " to ".join(map(format_number, interval)), METRICS[name])
    return table


def render_sweep(rows: list[Record]) -> RenderableType:
    names = ("usable", "attribution", "var_rank", "self_bleu4", "length")
    table = Table("group", "setting", *names, box=box.SIMPLE, collapse_padding=True)
    for row in rows:
        labels = (Text(escape_controls(row[key])) for key in ("group", "label"))
        table.add_row(*labels, *(format_number(row.get(name)) for name in names))
    return table


def render_calibration(result: Calibration) -> RenderableType:
    table = Table("KL in nats", "tokens", "", box=box.SIMPLE, title=f"median KL {result.median_kl:.3g}")
    for (low, high), count in zip(itertools.pairwise(HISTOGRAM_EDGES), result.histogram, strict=True):
        bar = "█" * round(40 * count / max(result.histogram))
        table.add_row(f"{low:g} to {high:g}", f"{count / result.tokens:.0%}", bar)
    return Group(table, Text(result.advice))


def render_history(entries: list[Record]) -> RenderableType:
    table = Table(*(name.replace("_", " ") for name in entries[0]), box=box.SIMPLE)
    for entry in entries:
        table.add_row(*map(format_number, entry.values()))
    return table


def _render_example(example: ExampleView) -> RenderableType:
    inputs = [Text.assemble((f"{label}: ", "bold"), text) for label, text in example.format_inputs(600)]
    table = Table(box=box.ROUNDED, show_lines=True, expand=True)
    for label in example.columns:
        table.add_column(Text(escape_controls(label)), ratio=1, overflow="fold")
    for row in example.iter_rows():
        table.add_row(*(_render_response(record) if record else None for record in row))
    return Group(*inputs, table, Text())


def _render_response(record: Record) -> Text:
    tokens = (
        (token.text, f"#111111 on {token.colour}" if token.colour else "bold") for token in view.iter_tokens(record)
    )
    text = Text.assemble(*tokens, (view.FINISH_NOTES.get(str(record.get("finish_reason")), ""), "italic red"))
    if verdict := view.format_verdict(record):
        text.append(f"\n{verdict}", "bold red" if record.get("accepted") is False else "bold")
    for citation in view.format_citations(record, 200):
        text.append(f"\n{citation}", "dim")
    return text
