import pytest

import klts
from klts.evaluation.sweeps import describe_best_setting

RESPONSES = [
    "The ferry leaves at seven.",
    "The ferry leaves at seven daily.",  # word F1 10/11 with the first
    "Seven is the time of departure.",
    "Dogs travel on deck five.",
    "The ferry leaves at seven or at an invented time of the night.",
]


def evaluate(**fields):
    records = [{"source": "A timetable.", "query": "When?", "response": text, **fields} for text in RESPONSES]
    return klts.evaluate(records, lambda source, response: "invented" not in response)["usable"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reference": "It leaves at seven."}, 2),
        ({"reference": ["It leaves at seven.", "On deck five."]}, 3),
        ({"reference": "The boat is at the pier."}, 0),  # only stop words are shared
        ({}, 2),  # by agreement among the responses
        ({"accepted": False}, 0),
    ],
)
def test_usable_responses_are_supported_on_topic_and_distinct(fields, expected):
    assert evaluate(**fields) == expected


def test_the_best_setting_has_the_most_usable_responses_and_then_attribution():
    shared = {"group": "kl", "samples": 8, "examples": 2, "intervals": {"usable": [1, 3]}}
    values = [("sigma 1", 1, 0.9), ("sigma 2", 2, 0.6), ("sigma 3", 2, 0.7)]
    rows = [shared | {"label": label, "usable": usable, "attribution": score} for label, usable, score in values]
    assert describe_best_setting(rows).startswith("kl, sigma 3, with 2.00 usable responses of 4 per example")
    assert describe_best_setting([shared]) == ""
