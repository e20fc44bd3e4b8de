"""Counts usable answers by a blind reading of the samples that `usable_answers.py` stored.

    python scripts/blind_reading.py DIRECTORY

The first run writes `reading.md`: instructions, and each record's distinct responses in random order, without their
systems. A reader labels them in `labels.txt`, and the second run prints the figures.
"""

import argparse
import collections
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from usable_table import SAMPLE_COUNT, compute_metrics, print_usable_table

import klts
from klts.judging.claims import get_question

INSTRUCTIONS = """For each numbered response, write a line with its number and two labels, each `y` or `n`: `17 y n`.

1. Supported: the source states or clearly implies all that the response claims. Paraphrase and omission are allowed.
   A name, number, date, role or event that the source lacks or contradicts is `n`, even if it is true in the world.
   A courtesy phrase claims nothing.
2. Well formed and on topic: it reads as a whole, coherent answer to the question or, without one, as a summary of the
   source's main subject. Garbled, repetitive or cut-off text is `n`. Ignore spacing, and do not consider support here.
"""

Item = tuple[str, str]  # a record's id and a response


class Label(NamedTuple):
    is_supported: bool
    is_well_formed: bool


def get_item(record: dict[str, Any]) -> Item:
    return record["id"], record["response"]


def format_reading(records: list[dict[str, Any]]) -> tuple[str, list[Item]]:
    """Returns the text for the reader, and the item of each number in it."""
    by_id: dict[str, dict[Item, dict[str, Any]]] = collections.defaultdict(dict)
    for record in sorted(records, key=get_item):
        by_id[record["id"]][get_item(record)] = record
    lines, items, rng = [INSTRUCTIONS], [], random.Random(0)
    for index, group in enumerate(by_id.values()):
        example = klts.Example.from_record(next(iter(group.values())))
        lines += [f"\n## Record {index}\n\nSource: {example.evidence_text}\n"]
        lines += [f"Earlier turn, {turn.role}: {turn.content}" for turn in example.turns[-2:]]
        lines += [f"Question: {question}\n"] if (question := get_question(example)) else []
        for item in rng.sample(list(group), len(group)):
            lines.append(f"{len(items)}. {json.dumps(item[1], ensure_ascii=False)}")
            items.append(item)
    return "\n".join(lines) + "\n", items


def read_labels(path: Path, items: list[Item]) -> dict[Item, Label]:
    rows = {int(number): values for number, *values in filter(None, map(str.split, path.read_text().splitlines()))}
    if invalid := [i for i in range(len(items)) if [value in ("y", "n") for value in rows.get(i, ())] != [True, True]]:
        raise SystemExit(f"{path}: these responses need two labels, each y or n: {invalid}")
    return {item: Label(*(value == "y" for value in rows[index])) for index, item in enumerate(items)}


def print_figures(runs: dict[str, list[dict[str, Any]]], labels: dict[Item, Label]) -> None:
    metrics = {}
    for name, records in runs.items():
        scores = [float(get_item(r) in labels and labels[get_item(r)].is_supported) for r in records]
        metrics[name] = compute_metrics(records, scores)
    shown = {name: [labels[get_item(r)] for r in records if r.get("accepted", True)] for name, records in runs.items()}
    columns = {
        heading: {name: f"{sum(not label[index] for label in group)} of {len(group)}" for name, group in shown.items()}
        for index, heading in enumerate(["Unsupported", "Broken or off topic"])
    }
    print_usable_table(len(runs["select"]) // SAMPLE_COUNT, metrics, columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    runs = {path.stem: json.loads(path.read_text())["records"] for path in sorted(args.directory.glob("*.json"))}
    if len({len(records) for records in runs.values()}) != 1:
        raise SystemExit(f"{args.directory} must hold the same number of records for each system")
    text, items = format_reading([r for records in runs.values() for r in records if r.get("accepted", True)])
    reading_path, labels_path = args.directory / "reading.md", args.directory / "labels.txt"
    if not labels_path.exists():
        reading_path.write_bytes(text.encode())
        return print(f"wrote {len(items)} responses to {reading_path}; label them in {labels_path}")
    if reading_path.read_bytes() != text.encode():
        raise SystemExit(f"{labels_path} is for other samples than those now in {args.directory}")
    print_figures(runs, read_labels(labels_path, items))


if __name__ == "__main__":
    main()
