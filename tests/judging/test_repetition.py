import pytest

import klts
from klts.judging.repetition import is_repetitive

SOURCE = "Coins were found in Gwynedd. New York police closed the New York office." + " Press the red button once." * 2


@pytest.mark.parametrize(
    ("query", "response", "expected"),
    [
        (None, "A hoard from Gwynedd has been found in Gwynedd.", True),
        (None, "A hoard has been found in Gwynedd. The hoard is of coins.", False),
        (None, "The New York office has been closed by police in New York.", False),
        (None, "Le trésor de la reine et le palais de la ville sont fermés.", False),
        ("Where?", "Old silver coins were found in Gwynedd. Silver coins were found in Gwynedd.", True),
        ("Refunds?", "Plans are refundable before 30 days. Plans are not refundable after 30 days.", False),
        ("How?", "1. Press the red button once.\n2. Wait.\n3. Press the red button once.", False),
        ("How?", "Press the red button once. " * 3, True),
        (None, "警察は警察署を閉鎖した。", False),
        ("Where?", "To see the coins, ask for the coins in Gwynedd.", False),
        ("What now?", "Donate the coins. Donate the coins.", True),
        ("Were they found?", "In Gwynedd. Coins were found in Gwynedd.", False),
        ("Who?", "It was Michael Jordan Jordan who had the coins.", True),
        ("Score?", "It was a 2-2 draw that they had had.", False),
        ("Where?", "The silver coins are with the silver coins.", True),
    ],
)
def test_repeats_by_hand(query, response, expected):
    assert is_repetitive(klts.Example(source=SOURCE, query=query), response) == expected
