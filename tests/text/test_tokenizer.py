import transformers

import klts
from klts.text.transformers_tokenizer import TransformersTokenizer


def test_a_character_of_several_tokens_goes_to_the_last(t5):
    assert t5.tokenizer.decode_incrementally(t5.tokenizer.encode("aé")) == ["a", "", "é", "<eos>"]


def test_a_broken_character_does_not_stop_a_byte_fallback_decoder():
    vocab = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", "a", "<0x0A>", "<0xE2>"])}
    tokenizer = TransformersTokenizer(transformers.LlamaTokenizer(vocab=vocab, merges=[]))
    assert tokenizer.decode_incrementally([3, 4, 5, 3]) == ["a", "\n", "", "\ufffda"]


def test_the_end_of_a_turn_comes_from_the_chat_format(get_sampler):
    assert get_sampler("llama2", chat=True).chat_format.format_end_of_turn() == "<end>"


def test_byt5_has_the_ids_of_transformers(get_sampler):
    sampler, text = get_sampler("byt5"), " Grüße,\n世界! "
    ids = transformers.ByT5Tokenizer()(text).input_ids
    assert sampler.tokenizer.encode(text) == ids and sampler.tokenizer.decode(ids) == text
    assert sampler.prompts({"source": "a </s> <extra_id_0>"}).ids.count(1) == 1
    assert sampler.requests.resolve_options(klts.Options()).max_new_tokens == 256
