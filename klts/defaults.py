"""Each default, stated once. It imports nothing, so that `klts --help` can show them at once."""

DEFAULT_MODEL = "google/flan-t5-base"
DEFAULT_NEW_TOKENS = 64
DEFAULT_NEW_BYTES = 256  # for ByT5
DEFAULT_CHAT_NEW_TOKENS = 512
# For `select` without a guide. Min-p keeps the contrast from promoting implausible tokens.
SELECTION_DEFAULTS: dict = {"guide": "kl_contrast", "alpha": 0.3, "min_p": 0.2}
CANDIDATES_PER_SAMPLE = 8

# By the name of the keyword. A flag has that name with hyphens, and a gin macro in capitals.
DEFAULTS: dict = {
    "guide": "kl",
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 0.95,
    "min_p": 0.0,
    "alpha": 0.5,
    "alpha_floor": 0.0,
    "theta": 0.1,
    "min_new_tokens": 0,
    "seed": 0,
}
TRAINING_DEFAULTS: dict = {
    "source_dropout": 0.1,
    "batch_size": 4,
    "accumulate": 4,
    "learning_rate": 1e-4,
    "max_target_tokens": 128,
    "save_every": 100,
}
SERVER_DEFAULTS: dict = {"max_requests": 64, "max_body_bytes": 2**20, "max_input_tokens": 4096, "max_new_tokens": 1024}
