import gin
import pytest

from klts import KltsError
from klts.presets import read_macros


@pytest.mark.parametrize(
    "text",
    [
        "_BASE = 0.5\nSIGMA = %_BASE\n_BASE = 2.0",
        "SIGMA = 1\neval/SIGMA = 9",
        "SIGMA = {'a': [%eval/X, (%Y,)]}\neval/X = 3\nX = 4\nY = %X",
        "SIGMA/macro.value = 7",
    ],
)
def test_macros_resolve_as_in_gin(text, tmp_path):
    (tmp_path / "a.gin").write_text(text)
    try:
        gin.parse_config(text)
        expected = gin.get_configurable("SIGMA/gin.macro")()
    finally:
        gin.clear_config()
    assert read_macros([str(tmp_path / "a.gin")])["SIGMA"] == expected


@pytest.mark.parametrize(
    ("binding", "message"), [("A=%B", "%B is not set"), ("A=%A", "refers to itself"), ("A=@f()", "@f")]
)
def test_a_macro_without_a_value_is_refused(binding, message):
    with pytest.raises(KltsError, match=message):
        read_macros([], [binding])
