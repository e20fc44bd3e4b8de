"""The inputs on which klts is compared with transformers, and klts's side of the comparison."""

from pathlib import Path

import numpy as np

from klts.buckets import round_up_to_bucket

RECORDING = Path(__file__).parents[1] / "recorded" / "transformers.npz"
REAL_MODELS = [
    "google/flan-t5-small",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
]
LONG = 40  # beyond every sliding window and position bucket of the tiny models
LONGEST = {"gemma3": 1100, "gpt2": 600}  # several prefill chunks
RECORDS = [
    {"source": "The ferry to Vell leaves at 7:40 and takes an hour.", "query": "When does the ferry leave?"},
    {"source": "Heavy rain closed three roads near Eastmere on Monday, and two schools sent pupils home. " * 2},
]
# Pinned here, so that a change of the built-in wording needs no new recording.
REPLAY = {
    "template": "{{ source }}\nQ: {{ query }}\nA:",
    "sigma": 1.0,
    "max_new_tokens": 12,
    "num_samples": 2,
    "batch_size": 2,
}


def token_cases(vocab, longest):
    """Prompts of unlike lengths, and a continuation for each. Id 0 is among the tokens."""
    rng = np.random.RandomState(1)
    prompts = [[0, *rng.randint(3, vocab, length - 1).tolist()] for length in (longest, 9, 2)]
    return prompts, rng.randint(0, vocab, (3, 10))


def kept_columns(vocab):
    return np.random.RandomState(2).permutation(vocab)[:48]


def forward(model, params, prompts, continuations):
    """The logits that predict each token of the continuations, from one right-padded batch."""
    prefill_ids, first_tokens = zip(*map(model.split_prompt, prompts), strict=True)
    tokens = np.full((len(prompts), round_up_to_bucket(max(map(len, prefill_ids)), 8)), 5, np.int32)
    for row, ids in zip(tokens, prefill_ids, strict=True):
        row[: len(ids)] = ids
    lengths = np.array([len(ids) for ids in prefill_ids], np.int32)
    inputs = np.column_stack([first_tokens, np.asarray(continuations)[:, :-1]]).astype(np.int32)
    return np.asarray(model.forward(params, model.prefill(params, tokens, lengths), lengths, inputs))
