import math
import types

from hypothesis import given
from hypothesis import strategies as st

from klts.engine.sequence import MAX_EXCLUDED_TOKENS
from klts.selection.prefix_tree import CandidatePath, choose_branches

VOCABULARY = [" It", " The", " ferry", " leaves", " sails", "boat", ".", "猫", "犬", "", "д"]


def make_path(ids, probabilities, max_prefix_characters=100, weight=1):
    tokens = [VOCABULARY[i] if i < len(VOCABULARY) else f" w{i}" for i in ids]
    sample = types.SimpleNamespace(token_ids=ids, tokens=tokens, log_prob=list(map(math.log, probabilities)))
    return CandidatePath(sample, max_prefix_characters, weight)


def test_the_order_of_branches_by_hand():
    paths = [make_path([0, 3, 6], [0.5, 0.2, 0.95]), make_path([1, 2, 4, 6], [0.3, 0.5, 0.1, 1])]
    # 0.8 * 2/3 * 0.5**0.3 = 0.43; 0.9 * 2/4 * 0.3**0.3 = 0.31; 0.5 * 3/4 * 0.3**0.3 = 0.26; and 0.2 at the root.
    expected = [((0,), (3,)), ((1, 2), (4,)), ((1,), (2,)), ((), (0, 1))]
    assert (choose_branches(paths, 9), choose_branches(paths, 2)) == (expected, expected[:2])
    assert choose_branches([paths[0]._replace(weight=0.4), paths[1]], 1) == [((1, 2), (4,))]


def test_no_branch_starts_inside_a_word_or_after_the_longest_valid_prefix():
    def get_prefixes(*arguments):
        return [branch.prefix for branch in choose_branches([make_path(*arguments)], 9)]

    assert get_prefixes([2, 5, 3], [0.5] * 3) == [(), (2, 5)]
    assert get_prefixes([7, 8], [0.5] * 2) == [(), (7,)]
    assert get_prefixes([9, 10, 9, 10, 6], [0.5] * 5) == [(), (9, 10, 9, 10)]  # two tokens for each letter
    assert get_prefixes([1, 2, 3], [0.5] * 3, len("The ")) == [(), (1,)]


def test_a_prefix_is_closed_once_its_tokens_cannot_all_be_excluded():
    paths = [make_path([i], [0.01]) for i in range(MAX_EXCLUDED_TOKENS + 1)]
    assert (len(choose_branches(paths[:-1], 1)), choose_branches(paths, 1)) == (1, [])


@given(st.lists(st.lists(st.integers(0, 4), max_size=5), min_size=1, max_size=6), st.integers(0, 8))
def test_no_branch_can_repeat_a_path_or_another_branch(responses, count):
    responses = [(*ids, 6) for ids in responses]
    branches = choose_branches([make_path(ids, [0.1] * len(ids)) for ids in responses], count)
    assert len({branch.prefix for branch in branches}) == len(branches) and min(count, 1) <= len(branches) <= count
    for prefix, excluded in branches:
        assert {ids[len(prefix)] for ids in responses if ids[: len(prefix)] == prefix} == set(excluded) != set()
