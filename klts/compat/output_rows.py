"""Reads the rows that T5X's infer.py and eval.py write as klts's samples. Needs no T5X."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from klts.config import Setting
from klts.decoding.guides import GUIDES, get_guide_properties
from klts.errors import KltsError
from klts.storage.record_log import Record
from klts.text.examples import Example
from klts.text.files import find_files, is_directory, read_records
from klts.text.prompts import count_common_prefix
from klts.text.templates import Template

# infer.py's shards, and eval.py's file for a step.
_OUTPUT_NAME = re.compile(r"(.*/)?([^/]+?)(?:(-predict\w*\.jsonl)-\d{5}-of-\d{5}|(-\d{6,}\.jsonl))")
_AUX_NAMES = ("kl", "temperature", "rank", "log_prob")


def find_output_files(path: str) -> list[str]:
    """Returns `path`, or the files of the one run of T5X in that directory, or a sweep's samples."""
    if path == "-" or not is_directory(path):
        return [path]
    names = [*find_files(path, "*"), *find_files(path, "inference_eval/*")]
    matches = list(filter(None, map(_OUTPUT_NAME.fullmatch, names)))
    runs = sorted({match[2] + (match[3] or match[4]) for match in matches})
    if len(runs) > 1:
        raise KltsError(f"{path} holds several runs; name the file of one: {', '.join(runs)}")
    files = [match[0] for match in matches] or find_files(path, "samples.jsonl")
    if not files:
        raise KltsError(f"{path} has no output of T5X's infer.py or eval.py, and no samples.jsonl")
    return files


def read_samples(path: str, fields: Mapping[str, str] | None = None, label: str | None = None) -> Iterator[Example]:
    """Like `read_examples`, with a record for each decode of a row that T5X wrote."""
    settings = None
    for index, (origin, row) in enumerate(read_records(path, fields, label)):
        if not _is_t5x_row(row):
            yield Example.from_record(row, origin)
            continue
        settings = _read_run_settings(label or path) if settings is None else settings
        try:
            records = convert_row({"settings": settings} | row, default_id=index)
        except (TypeError, IndexError, AttributeError, ValueError) as error:
            raise KltsError(
                f"{origin}: {error if isinstance(error, KltsError) else 'not a valid row of T5X'}"
            ) from error
        yield from (Example.from_record(record, origin) for record in records)


def convert_row(row: Record, default_id: int) -> list[Record]:
    """Returns a sample for each decode, best first, with whichever per-token lists the row has."""
    inputs: Record = row.get("inputs") or row.get("input") or {}
    responses = _get_responses(row)
    aux = row.get("aux") or {name.removeprefix("aux_"): row[name] for name in row if name.startswith("aux_")}
    columns = {name: aux[name] for name in (*_AUX_NAMES, "failed") if name in aux}
    columns |= {key: row[name] for key, name in [("token_ids", "prediction_tokens"), ("tokens",) * 2] if name in row}
    if isinstance(responses, str):
        responses, columns = [responses], {name: [values] for name, values in columns.items()}
    settings: Record = Setting(guide="baseline").record() | {"defaults": []} | (row.get("settings") or {"guide": "T5X"})
    if settings["sigma"] is None:  # the task's default, which is a float32
        settings["defaults"] = ["sigma"]
        settings["sigma"] = float(f"{inputs.get('default_sigma', Template.sigma):.6g}")
    if settings["guide"] in ("T5X", *(name for name in GUIDES if not get_guide_properties(GUIDES[name]).reads_sigma)):
        settings["sigma"] = "inf"
    example = _build_example(inputs, row.get("target"), default_id)
    return [
        example
        | {"sample": rank, "response": responses[index], "settings": settings}
        | _build_token_fields({name: values[index] for name, values in columns.items()})
        for rank, index in enumerate(reversed(range(len(responses))))
    ]


def _is_t5x_row(row: Any) -> bool:
    has_inputs = isinstance(row, dict) and isinstance(row.get("inputs", row.get("input")), dict)
    return has_inputs and "source" not in row and bool({"prediction", "output", "score"} & row.keys())


def _get_responses(row: Record) -> Any:
    """A task's postprocessor may have turned `prediction` into something else, so the others come first."""
    responses = next((row[name] for name in ("response", "output", "prediction") if name in row), None)
    if not all(isinstance(text, str) for text in (responses if isinstance(responses, list) else [responses])):
        raise KltsError("field 'prediction' must be text; T5X writes that in the modes predict and predict_with_aux")
    return responses


def _build_example(inputs: Record, target: Any, default_id: int) -> Record:
    prompt, short = inputs.get("inputs_pretokenized"), inputs.get("inputs_without_source_pretokenized", "")
    if prompt is None and "source" not in inputs:
        raise KltsError("field 'inputs' has no text of the prompt; add klts/gin/write_samples.gin to infer.py's files")
    target = target if isinstance(target, str) else inputs.get("targets_pretokenized")
    return {
        "id": inputs.get("id") or default_id,
        "source": inputs["source"] if "source" in inputs else _find_difference(prompt, short),
        "query": inputs.get("query") or None,
        "reference": json.loads(inputs["references"]) if "references" in inputs else target,
        "prompt": prompt or inputs["source"],
        "prompt_without_source": short,
    }


def _find_difference(prompt: Any, prompt_without_source: str) -> str:
    """Returns what is left of `prompt` without the words that both begin and end with."""
    words, others = prompt.split(), prompt_without_source.split()
    start = count_common_prefix(words, others)
    stop = len(words) - count_common_prefix(words[start:][::-1], others[start:][::-1])
    return " ".join(words[start:stop])


def _build_token_fields(columns: Record) -> Record:
    """Removes the padding, which is 0 in every column."""
    has_failed, padded = columns.pop("failed", False), [columns[n] for n in ("token_ids", *_AUX_NAMES) if n in columns]
    length = max((index + 1 for values in padded for index, value in enumerate(values) if value), default=0)
    fields = {name: values[:length] for name, values in columns.items()}
    return fields | ({"finish_reason": "error"} if has_failed else {})


def _read_run_settings(path: str) -> Record:
    """Returns the sampling settings from the `TASK.settings.json` of the run that wrote `path`, if there is one."""
    if match := _OUTPUT_NAME.fullmatch(path):
        directory = (match[1] or "./").removesuffix("inference_eval/") or "./"
        for file in find_files(directory, "*.settings.json"):
            if file.rpartition("/")[2] == f"{match[2]}.settings.json":
                [(_, stored)] = read_records(file)
                return {name: stored[name] for name in Setting().record() if name in stored}
    return {}
