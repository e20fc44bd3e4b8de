"""T5X's own sampler tests, with klts's function in place of T5X's."""

import unittest

import pytest

import klts

upstream = pytest.importorskip("t5x.decoding_test", reason="T5X is not installed")

# These two replace T5X's private helper with a mock, and so test no sampler but T5X's.
MOCKED = {"test_temperature_sample_num_decodes", "test_temperature_sample_num_decodes_with_initial_index"}
NAMES = [
    name
    for name in unittest.defaultTestLoader.getTestCaseNames(upstream.DecodeTest)
    if any(word in name for word in ("temperature_sample", "topp", "topk")) and name not in MOCKED
]


@pytest.mark.parametrize("name", NAMES)
def test_passes(name, monkeypatch):
    calls = []

    def sample_with_klts(*args, **kwargs):
        calls.append(args)
        return klts.temperature_sample(*args, **kwargs)

    def one_decode(*args, **kwargs):
        tokens, scores = sample_with_klts(*args, **kwargs)
        return tokens[:, 0], scores[:, 0]

    monkeypatch.setattr(upstream.decoding, "temperature_sample", sample_with_klts)
    monkeypatch.setattr(upstream.decoding, "_temperature_sample_single_trial", one_decode)
    upstream.DecodeTest(name).debug()
    assert calls
