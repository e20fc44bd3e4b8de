"""`klts evaluate` and `klts view` on rows in the layouts of T5X's scripts."""

import json

import pytest

from klts.compat.output_rows import convert_row

INPUTS = {"inputs_pretokenized": "Article: the tower is tall Question: how?", "targets_pretokenized": "tall"}
INPUTS |= {"inputs_without_source_pretokenized": "Article: Question: how?"}
AUX = {"kl": [[1, 0, 0], [2, 1, 1]], "temperature": [[0.5, 1, 0], [0.25, 0.5, 0.5]], "rank": [[2, 0, 0], [0, 0, 4]]}
ROW = {"inputs": INPUTS, "prediction": ["tall", "a <b>"], "prediction_tokens": [[7, 1, 0], [5, 6, 1]], "aux": AUX}
TOKENS = {"tokens": [["tall", "</s>"], ["a", " <b>", "</s>"]]}


def judge(source, response):
    return response in source


def test_decodes_become_samples_best_first_without_padding():
    best, other = convert_row(ROW, 0)
    assert (best["response"], best["rank"], other["token_ids"], other["kl"]) == ("a <b>", [0, 0, 4], [7, 1], [1, 0])
    assert (best["source"], best["reference"]) == ("the tower is tall", "tall")


@pytest.fixture
def output(tmp_path, write_records, monkeypatch):
    monkeypatch.setattr("klts.cli.evaluation.find_judge", lambda *_: judge)
    for shard in range(2):
        write_records(
            [ROW | TOKENS | {"inputs": INPUTS | {"id": f"r{shard}"}}],
            f"task-predict_with_aux.jsonl-0000{shard}-of-00002",
        )
    write_records([{"guide": "kl", "sigma": 0.3, "config": ""}], "task.settings.json")
    return tmp_path


def test_evaluate_reads_every_shard_of_a_directory(output, run):
    summary = json.loads(run("evaluate", output)[1])
    assert (summary["examples"], summary["samples"], summary["attribution"]) == (2, 4, 0.5)
    assert summary["var_rank"] == pytest.approx(20 / 5 - (6 / 5) ** 2)


def test_view_colours_tokens_and_replaces_no_other_file(output, run):
    page = output / "page.html"
    assert run("view", output, "--html", page)[0] == run("view", output, "--html", page)[0] == 0
    text = page.read_text()
    assert text.count("KL 2 · temperature 0.25") == 2 and "guided, sigma 0.3" in text
    assert "&lt;b&gt;" in text and "&lt;/s&gt;" not in text
    assert run("view", output, "--html", page, "--limit", 1)[0] == 2 and page.read_text() == text


def test_rows_of_eval_and_of_stock_t5x(write_records, run):
    evaluated = {"input": INPUTS, "target": "tall", "prediction": 3, "output": "very tall", "aux_rank": [1, 0]}
    status, shown, _ = run("view", write_records([evaluated, {"inputs": INPUTS, "prediction": "quite high"}]))
    assert status == 0 and "very tall" in shown and "quite high" in shown


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"inputs": {}, "prediction": "a"}, "write_samples.gin"),
        ({"inputs": INPUTS, "score": -1.5}, "field 'prediction' must be text"),
        (ROW | {"aux": {"rank": 3}}, "not a valid row of T5X"),
        (ROW | TOKENS | {"tokens": [["a"], ["b"]]}, "field 'kl' must be a list with a value for each token"),
    ],
)
def test_bad_rows_are_located(row, message, write_records, run):
    status, _, errors = run("view", write_records([row]))
    assert status == 2 and "in.jsonl, line 1" in errors and message in errors


def test_several_runs_are_not_mixed(output, write_records, run):
    write_records([ROW], "other-predict.jsonl-00000-of-00001")
    assert "holds several runs" in run("evaluate", output)[2]
