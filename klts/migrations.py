"""Reads settings of format 1. It differs from format 2 in these ways:

- The identity of a function or of a local model lacks its `+DIGEST` part.
- `max_input_tokens` is null for the default, which for a T5 was its training length.
- The default `max_new_tokens` was 64 for every model.
- `defaults` is absent.
- The built-in templates read a system prompt, or a query that names a format, differently.
- The default sigmas were `_FORMAT_1_SIGMAS` for every model, and `kl_contrast` had another formula, with no sigma.
- A T5 judge scored whole responses, and its name lacks `, by sentence`.
"""

import dataclasses
import json
import re

from klts.config import Options
from klts.models.base import Model
from klts.storage.manifests import StoredSettings
from klts.text.examples import Example
from klts.text.templates import TEMPLATES, Template, has_instructions

_FORMAT_1_NEW_TOKENS = 64
_FORMAT_1_SIGMAS = {"qa": 1.1, "conversation": 0.49, "summary": 0.98}
_SENTENCE_JUDGE_SUFFIX = ", by sentence"
_NEW_IDENTITY_PARTS = re.compile(rf"\+[0-9a-f]{{16}}|{_SENTENCE_JUDGE_SUFFIX}")


def migrate_identities(stored: StoredSettings, expected: StoredSettings) -> StoredSettings:
    """Completes each stored identity from `expected`, if the part that format 1 has is equal."""
    if stored.get("format") != 1:
        return stored
    truncated = json.loads(_NEW_IDENTITY_PARTS.sub("", json.dumps(expected)))
    return stored | {name: expected[name] for name in expected if stored.get(name) == truncated[name]}


def has_format_1_identity(stored: str, expected: str) -> bool:
    return stored == _NEW_IDENTITY_PARTS.sub("", expected)


def has_judge_changed(stored: str, expected: str) -> bool:
    """Whether the judge named `stored` is the model of `expected`, but scored whole responses."""
    return _SENTENCE_JUDGE_SUFFIX in expected and has_format_1_identity(stored, expected)


def migrate_settings(stored: StoredSettings, expected: StoredSettings, model: Model) -> StoredSettings:
    """Returns a sample's or a sweep's settings in the current format."""
    if stored.get("format") == 1 and stored["max_input_tokens"] is None:
        reserved = 0 if model.is_encoder_decoder else stored["max_new_tokens"]
        stored = stored | {"max_input_tokens": model.max_positions - reserved}
    if stored.get("format") == 1 and stored.get("guide") == expected.get("guide") == "kl_contrast":
        stored = stored | {"sigma": expected["sigma"]}
    return migrate_identities(stored, expected)


def apply_stored_defaults(options: Options, stored: StoredSettings, model: Model) -> Options:
    """Gives a run that format 1 began the defaults that it had then, so that the same command continues it."""
    if stored.get("format") != 1:
        return options
    if options.max_new_tokens is None and stored.get("max_new_tokens") == _FORMAT_1_NEW_TOKENS:
        options = dataclasses.replace(options, max_new_tokens=_FORMAT_1_NEW_TOKENS)
    if options.max_input_tokens is None and stored.get("max_input_tokens") is None and model.is_encoder_decoder:
        options = dataclasses.replace(options, max_input_tokens=model.max_positions)
    return dataclasses.replace(options, template_sigmas=tuple(_FORMAT_1_SIGMAS.items()))


def migrate_template(stored: StoredSettings, expected: StoredSettings, example: Example) -> StoredSettings:
    """Accepts the default template and sigma that format 1 chose by other fields of `example`."""
    sigma = _FORMAT_1_SIGMAS.get(stored.get("template", ""))
    if stored.get("format") != 1 or sigma is None or not _has_new_fields(example):
        return stored
    names = [name for name in expected["defaults"] if name == "template" or stored["sigma"] == sigma]
    return stored | {name: expected[name] for name in names}


def find_method_change(stored: StoredSettings, example: Example, is_chat: bool) -> str:
    """Describes why new samples would differ in method from a stored one with equal settings, or returns ""."""
    if (stored.get("format"), stored.get("guide")) == (1, "kl_contrast"):
        return f"klts {stored.get('klts')} began it with another formula for kl_contrast"
    is_reworded = is_chat and stored.get("template") in TEMPLATES and has_instructions(example.get_text("query"), [])
    if stored.get("format") == 1 and example.prompt is None and (is_reworded or _has_new_fields(example)):
        return f"klts {stored.get('klts')} began it with another prompt for {example.origin}"
    return ""


def infer_defaults(stored: StoredSettings) -> list[str]:
    """Returns which of `sigma` and `template` the user left to their defaults."""
    if "defaults" in stored:
        return stored["defaults"]
    template = stored.get("template")
    has_default_sigma = stored.get("sigma") == _FORMAT_1_SIGMAS.get(template or "", Template.sigma)
    return ["template"] * (template is None or template in TEMPLATES) + ["sigma"] * has_default_sigma


def _has_new_fields(example: Example) -> bool:
    return example.messages is not None or any(turn.role == "system" for turn in example.turns)
