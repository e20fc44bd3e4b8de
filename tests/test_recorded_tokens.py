"""A seed gives the tokens that commit e17ec6d gave, for every architecture and each guide whose formula it had."""

import json
from pathlib import Path

import pytest

import klts

RECORDED = json.loads((Path(__file__).parent / "recorded" / "tokens.json").read_text())
GUIDES = ["kl", "baseline", "cad", "adacad", "entropy"]
RECORDS = [
    {"id": i, "source": f"Fact {i}: Ada has {i * 37} " + "words " * (i * i * 5), "query": f"What is {i}?"}
    for i in range(4)
]


@pytest.mark.parametrize("family", dict.fromkeys(name.partition(":")[0] for name in RECORDED))
def test_tokens_are_unchanged(family, get_sampler, monkeypatch):
    # One program for all guides, as in the server, compiles in a fraction of the time of five.
    monkeypatch.setattr(get_sampler(family).planner, "merges_guides", family != "t5-1.1")
    template = "{{ source }}\nQ: {{ query }}\nA:"
    options = klts.Options(num_samples=2, max_new_tokens=20, seed=5, template=template, stop=("e",))
    [samples] = get_sampler(family).generate_windows(
        RECORDS, [klts.Setting(guide=g, sigma=1.0) for g in GUIDES], options
    )
    for guide in GUIDES:
        assert [s.token_ids for s in samples if s.settings["guide"] == guide] == RECORDED[f"{family}:{guide}"], guide
