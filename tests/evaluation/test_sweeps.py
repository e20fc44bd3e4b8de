import collections
import csv
import json
import math

import pytest
import tiny

import klts
from klts.evaluation.grids import expand_grid
from klts.report.sweep import write_report

GRID = {
    "=plain": {"guide": "baseline", "top_p": [0, 0.9]},
    "<i>guided": {"sigma": [0.01, 1]},
    "again": {"sigma": 1},
}


def judge(source, response):
    return len(response) % 5 / 4


def sweep(sampler, records, directory, **keywords):
    return klts.sweep(sampler, records, directory, **{"grid": GRID, "judge": judge, "max_new_tokens": 8} | keywords)


def test_the_papers_grid():
    points = expand_grid("configs/paper.gin", {})
    sizes = {"baseline T": 11, "baseline top-p": 15, "baseline top-k": 12, "guided T": 11, "guided top-p": 11}
    assert collections.Counter(point.group for point in points) == sizes
    guided = [point.setting for point in points if point.group == "guided T"]
    assert [s.sigma for s in guided] == [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1, 3, math.inf]
    assert {(s.temperature, s.top_k, s.top_p) for s in guided} == {(0.7, 40, 1)}


def test_a_sweep_has_the_samples_and_metrics_of_separate_runs(t5, records, tmp_path):
    rows = sweep(t5, records[:4], tmp_path)
    stored = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert len(stored) == 4 * 4 * 2  # the setting that two groups share is drawn once
    for row, point in zip(rows, expand_grid(GRID, {}), strict=True):
        alone = t5.generate(records[:4], num_samples=2, max_new_tokens=8, **vars(point.setting))
        assert [r["token_ids"] for r in stored if r["setting_index"] == row["setting_index"]] == [
            s.token_ids for s in alone
        ]
        metrics = klts.evaluate(alone, judge)
        assert [row[k] for k in ("attribution", "var_rank", "self_bleu4")] == [
            metrics[k] for k in ("attribution", "var_rank", "self_bleu4")
        ]

    page = write_report(tmp_path).read_text()
    assert page.count("data:image/png") == 3 and "&lt;i&gt;guided" in page and "<i>guided" not in page
    table = list(csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))
    assert (table[0]["group"], float(table[1]["attribution"])) == ("'=plain", rows[1]["attribution"])


def test_a_sweep_resumes_from_a_partial_line_and_refuses_another_run(unused_t5, records, tmp_path):
    rows, samples = sweep(unused_t5, records[:4], tmp_path), tmp_path / "samples.jsonl"
    complete = samples.read_bytes()
    unused_t5.clear_prefix_cache()  # as in a new process
    samples.write_bytes(complete[: len(complete) // 3])
    assert sweep(unused_t5, records[:4], tmp_path) == rows and samples.read_bytes() == complete
    for other, change in [(records[:4], {"seed": 1}), (records[1:5], {})]:
        with pytest.raises(klts.KltsError, match=r"holds another run \((seed|input) was"):
            sweep(unused_t5, other, tmp_path, **change)
    with pytest.raises(klts.KltsError, match="judge was"):
        sweep(unused_t5, records[:4], tmp_path, judge=lambda source, response: 0.5)
    broken = tiny.write("t5-1.1", tmp_path / "broken", edit=lambda tensors: tensors.pop("shared.weight"))
    with pytest.raises(klts.KltsError, match="no tensor"):
        sweep(klts.Sampler.from_pretrained(broken, lazy=True), records[:4], tmp_path, overwrite=True)
    assert samples.read_bytes() == complete
    assert sweep(unused_t5, records[:4], tmp_path, seed=1, overwrite=True) != rows


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"g": {"sigam": 1}}, "did you mean sigma"),
        ({"g": {"sigma": [1, 0]}}, "'g': sigma must"),
        ({}, "GRID must"),
    ],
)
def test_bad_grids(grid, message):
    with pytest.raises(klts.KltsError, match=message):
        expand_grid(grid, {})
