"""The text of a response and where it stops, with a guide that forces given tokens."""

import json

import jax.numpy as jnp
import pytest
import tiny
import transformers

import klts


def generate_forced(sampler, token_ids, **keywords):
    def force_tokens(seen, settings):
        token = jnp.array(token_ids)[jnp.minimum(seen.drawn, len(token_ids) - 1)]
        return jnp.where(jnp.arange(seen.log_p.shape[-1]) == token[:, None], 0.0, -1e4), settings.temperature

    return sampler.generate({"source": "s"}, guide=force_tokens, max_new_tokens=len(token_ids), **keywords)[0]


def encode(sampler, text):
    return sampler.tokenizer.encode(text, add_special_tokens=False)


def test_leading_whitespace_does_not_match_a_stop_string(t5):
    sample = generate_forced(t5, encode(t5, "\n\nab\ncd"), stop="\n")
    assert (sample.response, sample.finish_reason) == ("ab", "stop")


def test_the_stop_flag_reads_escapes(t5, run):
    stops = ["--stop", r"\n", "--stop", r"a\tb\\n"]
    _, output, _ = run("generate", "--source", "s", "--model", t5.files.name, "--max-new-tokens", 1, *stops)
    assert json.loads(output)["settings"]["stop"] == ["\n", "a\tb\\n"]


def test_a_special_token_can_be_a_stop_string(t5):
    token_ids = [*encode(t5, "ab"), tiny.START, *encode(t5, "cd")]
    sample = generate_forced(t5, token_ids, stop="<start>")
    assert (sample.response, sample.finish_reason, sample.token_ids) == ("ab", "stop", token_ids[:3])


def test_a_character_that_the_length_limit_cuts_is_omitted(t5):
    assert generate_forced(t5, encode(t5, "aé東")[:-1]).response == "aé"


def test_an_incomplete_character_spares_the_byte_tokens_before_it():
    from klts.text.transformers_tokenizer import TransformersTokenizer

    vocab = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", "a", "<0xC3>", "<0xA9>"])}
    tokenizer = TransformersTokenizer(transformers.LlamaTokenizer(vocab=vocab, merges=[]))
    assert tokenizer.decode_complete_characters([3, 4, 5, 4]) == "aé"


def test_a_cut_off_response_is_reported_and_marked(t5, run, tmp_path):
    arguments = ["--source", "s", "--model", t5.files.name, "--max-new-tokens", 2, "--html", tmp_path / "a.html"]
    assert "1 sample reached --max-new-tokens" in run("generate", *arguments)[2]
    assert "cut off at the token limit" in (tmp_path / "a.html").read_text()
    assert "cut off" not in generate_forced(t5, [5, tiny.EOS])._repr_html_()


@pytest.mark.hub
def test_a_response_shows_an_unknown_token(get_hub_sampler):
    tokenizer = get_hub_sampler("google/flan-t5-small").tokenizer
    assert tokenizer.decode(tokenizer.encode("a {21}")) == "a <unk>21<unk>"


@pytest.mark.hub
def test_finetune_refuses_a_reference_with_unknown_tokens(tmp_path):
    with pytest.raises(klts.KltsError, match=r"field 'reference' has characters that the model cannot write \({ }\)"):
        klts.finetune("google/flan-t5-small", [{"source": "21 chairs", "reference": "{21}"}] * 2, tmp_path, steps=1)
