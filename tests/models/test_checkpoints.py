import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tiny

import klts
from klts.models.loader import export_tensors
from klts.models.registry import build_model

LOAD = klts.Sampler.from_pretrained


def test_shards_load_like_one_file(tmp_path, t5):
    directory = tiny.write("t5-1.1", tmp_path)
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    homes = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        safetensors.numpy.save_file({k: v for k, v in tensors.items() if homes[k] == file}, directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    jax.tree.map(np.testing.assert_array_equal, LOAD(directory).params, t5.params)


@pytest.mark.parametrize("family", ["t5", "gemma3", "gpt2", "t5gemma", "gemma4"])
def test_tensors_come_back_as_they_were(family, get_sampler):
    sampler = get_sampler(family)
    stored = safetensors.numpy.load_file(sampler.files.directory / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, export_tensors(sampler.model, sampler.params), stored)


def test_flan_resaved_by_transformers_keeps_its_own_unscaled_head(tmp_path, t5):
    directory = tiny.write("t5-1.1", tmp_path, tie_word_embeddings=True, scale_decoder_outputs=False)
    assert LOAD(directory).model == t5.model
    assert (t5.model.is_tied, t5.model.output_scale) == (False, 1.0)


def test_a_missing_output_matrix_is_an_error_and_not_a_guess(tmp_path):
    with pytest.raises(klts.KltsError, match=r"no tensor lm_head\.weight"):
        LOAD(tiny.write("t5-1.1", tmp_path, edit=lambda tensors: tensors.pop("lm_head.weight")))


def test_a_config_that_disagrees_with_the_tensors(tmp_path):
    with pytest.raises(klts.KltsError, match=r"wi\.weight is float32\[40, 24\], but config.json implies \[41, 24\]"):
        LOAD(tiny.write("t5", tmp_path, d_ff=41))


def test_a_truncated_file(tmp_path):
    file = tiny.write("t5", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(klts.KltsError, match="truncated or damaged"):
        LOAD(tmp_path)


def test_pickles_are_not_read(tmp_path):
    (tiny.write("t5", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(klts.KltsError, match="reads only safetensors"):
        LOAD(tmp_path)


def test_a_models_own_code_never_runs(tmp_path):
    directory = tiny.write("gpt2", tmp_path, auto_map={"AutoConfig": "own.Config", "AutoTokenizer": ["own.T", "own.T"]})
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert LOAD(directory).model.layer_count == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("t5", {"model_type": "bart"}, "bart"),
        ("qwen3", {"model_type": "qwen3_moe", "num_experts": 8}, "'qwen3_moe', a mixture of experts,"),
        (
            "qwen3",
            {"model_type": "qwen3_5", "text_config": {"layer_types": ["linear_attention"]}},
            "linear-attention hybrid",
        ),
        ("gemma4", {"enable_moe_block": True}, "mixture of experts"),
        ("gemma4", {"per_layer_config": {"1": {"hidden_size": 8}}}, "hidden_size in per_layer_config"),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama3", {"hidden_act": "mish"}, "mish"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, named):
    with pytest.raises(klts.KltsError, match=named):
        build_model(tiny.CONFIGS[family] | changes)


@pytest.mark.parametrize("dtype", ["float16", np.float16])
def test_float16_is_refused(dtype, get_model_directory):
    with pytest.raises(klts.KltsError, match="float16 is refused"):
        LOAD(get_model_directory("t5"), dtype=dtype)


@pytest.mark.parametrize("family", ["t5-1.1", "llama3"])
def test_bfloat16_stays_close_to_float32(family, get_model_directory, get_sampler, records):
    half = LOAD(get_model_directory(family), dtype="bfloat16")
    assert {x.dtype.name for x in jax.tree.leaves(half.params)} == {"bfloat16"}
    first_kl = [
        [s.kl[0] for s in sampler.generate(records[:2], max_new_tokens=2)] for sampler in (half, get_sampler(family))
    ]
    np.testing.assert_allclose(*first_kl, rtol=0.2, atol=0.005)
    assert first_kl[0] != first_kl[1]


def rename_tensor(old, new):
    return lambda tensors: tensors.update({new: tensors.pop(old)})


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3", {"edit": rename_tensor("model.embed_tokens.weight", "lm_head.weight")}),
        ("t5", {"edit": rename_tensor("shared.weight", "decoder.embed_tokens.weight")}),
        ("t5", {"edit": rename_tensor("shared.weight", "lm_head.weight")}),
        ("llama3", {"hidden_act": "swish"}),
        ("llama3", {"hidden_activation": "gelu"}),
    ],
)
def test_equivalent_checkpoints_give_equal_samples(family, changes, get_model_directory, tmp_path):
    samplers = LOAD(tiny.write(family, tmp_path, **changes)), LOAD(get_model_directory(family))
    actual, expected = (sampler.generate({"source": "s"}, max_new_tokens=3)[0].log_prob for sampler in samplers)
    assert actual == expected


def test_the_start_token_comes_from_the_generation_config(tmp_path):
    (tiny.write("t5", tmp_path, decoder_start_token_id=None) / "generation_config.json").write_text(
        '{"decoder_start_token_id": 7}'
    )
    assert LOAD(tmp_path).model.start_id == 7


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama3", {"is_causal": False}, "is_causal"),
        ("llama3", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config is not implemented"),
        (
            "t5",
            {"edit": lambda t: t.update({"decoder.embed_tokens.weight": t["shared.weight"] + 1})},
            "decoder.embed_tokens.weight differs",
        ),
        (
            "t5",
            {"edit": lambda t: t.update({"shared.weight": t["shared.weight"].astype(jnp.float8_e4m3fn)})},
            "shared.weight is F8_E4M3",
        ),
    ],
)
def test_a_checkpoint_that_klts_would_misread_is_refused(family, changes, message, tmp_path):
    with pytest.raises(klts.KltsError, match=message):
        LOAD(tiny.write(family, tmp_path, **changes))


def test_an_adapter_is_refused(tmp_path):
    (tiny.write("llama3", tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(klts.KltsError, match=r"adapter_config\.json is not supported"):
        LOAD(tmp_path)


def test_a_token_beyond_the_embedding_is_refused(tmp_path):
    def remove_last_token(tensors):
        tensors["shared.weight"] = tensors["shared.weight"][:-1]

    sampler = LOAD(tiny.write("t5", tmp_path, edit=remove_last_token, vocab_size=tiny.VOCAB - 1))
    assert sampler.prompts({"source": "s"}).ids
    with pytest.raises(klts.KltsError, match="'<end>' has id 258, but the model's embedding has only 258 rows"):
        sampler.prompts({"prompt": "a<end>", "prompt_without_source": "a"})
