"""SentencePiece models that differ from T5's own, against the sentencepiece library."""

import io
import random

import pytest
import sentencepiece

import klts
from klts.compat.convert import convert

TEXT = "the tower of Győr  is 東京 old"
OPTIONS = {
    "byte_fallback": {"byte_fallback": True, "vocab_size": 300, "user_defined_symbols": ["▁<extra_id_0>"]},
    "bpe": {"model_type": "bpe", "byte_fallback": True, "vocab_size": 300},
}


@pytest.fixture(scope="module", params=[(name, is_converted) for name in OPTIONS for is_converted in (False, True)])
def case(request, tiny_t5, tmp_path_factory):
    (name, is_converted), rng, model = request.param, random.Random(0), io.BytesIO()
    words = "the tower of is old river runs north town who built it <b> / _ 0 x".split()  # noqa: SIM905
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=8)) for _ in range(200)), model_writer=model,
        hard_vocab_limit=False, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, num_threads=1, minloglevel=2, **OPTIONS[name],
    )  # fmt: skip
    directory = tiny_t5(vocab_size=416)
    (directory / "spiece.model").write_bytes(model.getvalue())
    if is_converted:
        root = tmp_path_factory.mktemp("converted")
        convert(str(directory), root / "t5x")
        convert(str(root / "t5x"), directory := root / "back")
    return klts.Sampler.from_pretrained(directory), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_ids_and_text_are_those_of_sentencepiece(case):
    sampler, processor = case
    token_ids = sampler.prompts({"source": TEXT}, template="{{ source }}").ids
    assert token_ids == [*processor.encode(TEXT), 1]
    assert sampler.tokenizer.decode(token_ids) == processor.decode(token_ids) == " ".join(TEXT.split())
    assert "".join(sampler.tokenizer.decode_incrementally(token_ids)) == " ".join(TEXT.split()) + "</s>"


def test_only_a_ready_prompt_can_hold_a_sentinel(case):
    sampler, text = case[0], "the <extra_id_0> old </s> town"
    ready = sampler.prompts({"prompt": text, "prompt_without_source": ""}).ids
    assert sampler.tokenizer.decode(ready) == "the old town" and ready.count(1) == 2
    escaped = sampler.prompts({"source": text}, template="{{ source }}").ids
    assert sampler.tokenizer.decode(escaped).replace(" ", "") == text.replace(" ", "") and escaped.count(1) == 1
