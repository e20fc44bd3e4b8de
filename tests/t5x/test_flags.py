"""The bare-word flag and the macros, on real gin."""

import gin
import pytest

import klts.t5x.flags  # noqa: F401
from klts.config import SETTING_NAMES, Setting
from klts.decoding.guides import ALIASES, GUIDES
from klts.t5x import guidance


def parse(*bindings):
    gin.clear_config()
    gin.parse_config_files_and_bindings(["klts/gin/decoding.gin"], bindings)
    return gin.get_configurable(guidance.Guidance)()


@pytest.fixture(autouse=True)
def clean_config():
    yield
    gin.clear_config()


@pytest.mark.parametrize("name", [*GUIDES, *ALIASES])
@pytest.mark.parametrize("spelling", ["{}", "'{}'", "{}  # a comment"])
def test_every_guide_can_be_named(name, spelling):
    chosen = parse(f"decoding_fn = {spelling.format(name)}", "SEED = 4")
    assert (chosen.guide, chosen.seed) == (name, 4)


@pytest.mark.parametrize("word", ["kl_guded", "kl-guided", "'kl_guded'"])
def test_a_misspelt_name_lists_the_valid_ones(word):
    with pytest.raises(ValueError, match=r"did you mean kl_guided.*baseline"):
        parse(f"decoding_fn = {word}")


@pytest.mark.parametrize("line", ["SIGMA = baseline", "my_decoding_fn = baseline", "decoding_fn = [baseline]"])
def test_other_bare_words_are_still_errors(line):
    with pytest.raises(SyntaxError):
        parse(line)


def test_defaults_are_those_of_generate():
    assert parse().record().items() >= Setting().record().items()


def test_every_setting_has_a_macro():
    values = {name: 3 if name == "top_k" else 0.25 for name in SETTING_NAMES if name != "guide"}
    assert parse(*(f"{name.upper()} = {value}" for name, value in values.items())).get_numeric_params() == values
