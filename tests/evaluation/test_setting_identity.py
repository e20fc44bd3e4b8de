"""What counts as the same setting, and as the same guide, converter or judge."""

import functools
import json

import pytest

import klts

GRID = {"g": {"sigma": [1]}}


def score(source, response, value=0.5):
    return value


def close_over(value):
    return lambda source, response: value


def bind_default(value):
    return lambda source, response, value=value: value


class Scorer:
    def __init__(self, value):
        self.value = value

    def __call__(self, source, response):
        return self.value


def read_global(value):
    return eval("lambda source, response: THRESHOLD", {"THRESHOLD": value})


@pytest.mark.parametrize(
    "make_judge",
    [
        lambda value: functools.partial(score, value=value),
        close_over,
        bind_default,
        read_global,
        Scorer,
        lambda value: Scorer(value).__call__,
    ],
)
def test_a_sweep_refuses_a_judge_with_other_state(make_judge, t5, records, tmp_path):
    sweep = functools.partial(klts.sweep, t5, records[:2], tmp_path, grid=GRID, max_new_tokens=4)
    assert sweep(judge=make_judge(0.1)) == sweep(judge=make_judge(0.1))
    with pytest.raises(klts.KltsError, match="judge was"):
        sweep(judge=make_judge(0.9))


def test_a_converters_bound_arguments_are_part_of_its_setting(t5):
    def scale(kl, base, sigma, factor):
        return base * factor

    converters = [functools.partial(scale, factor=factor) for factor in (0.1, 0.9, 0.1)]
    names = [t5.generate({"source": "s"}, converter=c, max_new_tokens=1)[0].settings["guide"] for c in converters]
    assert names[0] == names[2] != names[1]


def test_evaluate_has_one_group_for_each_setting_that_the_user_chose(t5, run, write_records):
    records = [{"source": "a", "query": "q"}, {"source": "b"}]  # their templates have different sigmas
    choices = [{"guide": "cad", "alpha": 0.2}, {"guide": "cad", "alpha": 1}, {}, {"seed": 1}, {"stop": "x"}]
    samples = [s.record() for choice in choices for s in t5.generate(records, max_new_tokens=2, **choice)]
    summary = json.loads(run("evaluate", write_records(samples), "--judge", "operator:contains")[1])
    assert {label: group["samples"] for label, group in summary["by_setting"].items()} == {
        "cad, alpha 0.2, top-p 0.95, stop []": 2,
        "cad, alpha 1, top-p 0.95, stop []": 2,
        "guided, sigma by template, top-p 0.95, stop []": 4,
        "guided, sigma by template, top-p 0.95, stop ['x']": 2,
    }


def test_a_sweep_resumes_when_its_input_has_an_attribution_field(unused_t5, records, tmp_path):
    examples = [record | {"attribution": "CC BY", "setting_index": "mine"} for record in records[:2]]
    sweep = functools.partial(klts.sweep, unused_t5, examples, tmp_path, grid=GRID, judge=score, max_new_tokens=4)
    expected, samples = sweep(), tmp_path / "samples.jsonl"
    unused_t5.clear_prefix_cache()  # as in a new process
    samples.write_text(samples.read_text().splitlines(keepends=True)[0])
    assert sweep() == expected and samples.read_text().count('"original_attribution": "CC BY"') == 4


def test_sweep_and_finetune_report_truncated_sources(t5, records, tmp_path, caplog):
    keywords = {"max_input_tokens": 32, "template": "{{ source }}"}
    klts.sweep(t5, records[:2], tmp_path / "sweep", grid=GRID, judge=score, max_new_tokens=4, **keywords)
    klts.finetune(t5.files.name, records[:2], tmp_path / "tuned", steps=1, **keywords)
    assert "2 samples saw a trimmed source" in caplog.text and "1 example saw a trimmed source" in caplog.text
