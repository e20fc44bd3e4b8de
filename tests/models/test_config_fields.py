"""Walks the fields of transformers' config classes: each changes klts's model, is refused, or is listed here."""

import copy
import dataclasses

import pytest
import tiny
import transformers

from klts import KltsError
from klts.models.registry import build_model, get_text_config

# No forward pass at inference reads these.
NOT_IN_THE_FORWARD_PASS = """architectures chunk_size_feed_forward dtype id2label label2id problem_type return_dict
output_attentions output_hidden_states transformers_version use_cache pretraining_tp initializer_range initializer_factor
attention_dropout attn_pdrop embd_pdrop resid_pdrop dropout_rate classifier_dropout classifier_dropout_rate
bos_token_id eos_token_id pad_token_id is_decoder is_encoder_decoder tokenizer_class
summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj"""
EXCEPTIONS = {
    "gpt2": "reorder_and_upcast_attn",  # it changes only half precision
    "gemma4_text": "num_experts top_k_experts moe_intermediate_size",  # enable_moe_block is refused
    "t5gemma": "vocab_size",  # each half has its own
    "t5_gemma_module": "tie_word_embeddings max_position_embeddings",  # the outer config's and the encoder's count
}
# These fields act only together with others.
CONTEXTS = {
    "max_window_layers": {"use_sliding_window": True, "sliding_window": 6, "layer_types": None},
    "use_sliding_window": {"sliding_window": 6, "max_window_layers": 0, "layer_types": None},
    "sliding_window": {"use_sliding_window": True, "max_window_layers": 0, "layer_types": None},
    "layer_types": {"use_sliding_window": True, "sliding_window": 6},
    "num_hidden_layers": {"layer_types": None},
    "use_double_wide_mlp": {"num_kv_shared_layers": 2},
    "original_max_position_embeddings": {
        "partial_rotary_factor": 0.75,
        "rope_scaling": tiny.CONFIGS["phi4"]["rope_scaling"],
    },
}
OTHER_VALUES = {
    **dict.fromkeys(["hidden_act", "hidden_activation", "activation_function", "feed_forward_proj"], ("relu", "silu")),
    "rope_parameters": ({"rope_type": "default", "rope_theta": 7.0},),
    "max_window_layers": (0, 1),
    "use_bidirectional_attention": (True, "all"),
}


def list_other_values(name, value, layer_count):
    if name in ("layer_types", "no_rope_layers"):
        return [
            [kind] * layer_count
            for kind in ((0, 1) if name == "no_rope_layers" else ("sliding_attention", "full_attention"))
        ]
    if name == "rope_parameters" and "rope_theta" not in value:
        return [dict.fromkeys(value, OTHER_VALUES[name][0])]
    return OTHER_VALUES.get(name) or ([True, False] if isinstance(value, bool) else [2 * (value or 1), 2, 2.0])


def changes_or_is_refused(config, name, part=None):
    def build(fields):
        return build_model(config | {part: fields} if part else fields)

    fields = {k: v for k, v in ((config[part] if part else config) | CONTEXTS.get(name, {})).items() if v is not None}
    fields = {k: v for k, v in fields.items() if name != "rope_parameters" or k != "rope_scaling"}
    parsed, original = (
        transformers.AutoConfig.for_model(**copy.deepcopy(config | {part: fields} if part else fields)),
        build(fields),
    )
    values = (getattr(parsed, part) if part else parsed).to_dict()
    outcomes = []
    for value in list_other_values(name, values.get(name), values.get("num_hidden_layers")):
        try:
            outcomes.append(build(fields | {name: value}) != original)
        except KltsError as error:
            outcomes.append("not valid" not in str(error))
    return any(outcomes)


CASES = {
    get_text_config(config)["model_type"]: (get_text_config(config), None) for config in reversed(tiny.CONFIGS.values())
}
CASES["t5gemma decoder"] = tiny.CONFIGS["t5gemma"], "decoder"


@pytest.mark.parametrize(("config", "part"), CASES.values(), ids=CASES)
def test_no_field_is_ignored(config, part):
    parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    parsed = getattr(parsed, part) if part else parsed
    known = f"{NOT_IN_THE_FORWARD_PASS} encoder decoder {EXCEPTIONS.get(parsed.model_type, '')}".split()
    names = [field.name for field in dataclasses.fields(parsed) if field.name not in known]
    assert len(names) > 0 and [name for name in names if not changes_or_is_refused(config, name, part)] == []


def test_the_walk_reports_a_field_that_klts_does_not_read():
    assert not changes_or_is_refused(tiny.CONFIGS["llama3"], "attention_dropout")
