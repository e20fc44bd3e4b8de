import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial import distance

from klts import KltsError
from klts.decoding import guides
from klts.decoding.settings import make_settings

P, Q = np.array([0.5, 0.3, 0.2]), np.array([0.7, 0.1, 0.2])


def apply(name, p=P, q=Q, **settings):
    log_p, log_q = jnp.log(p)[None], jnp.log(q)[None]
    kl = guides.compute_kl(log_p, log_q)
    seen = guides.GuideInputs(log_p, log_q, kl, kl, jnp.zeros(1), jnp.ones(1, int), None)
    logits, temperature = guides.find_guide(name)(seen, make_settings(1, **settings))
    return special.softmax(np.asarray(logits[0])), temperature.item()


def apply_contrast(a):
    return special.softmax((1 + a) * np.log(P) - a * np.log(Q))


def test_kl_changes_only_the_temperature():
    probabilities, temperature = apply("kl_guided", sigma=0.1)
    assert probabilities == pytest.approx(P)
    assert temperature == pytest.approx(0.5 ** (stats.entropy(P, Q) / 0.1), rel=1e-5)


def test_context_aware_decoding():
    assert apply("cad") == (pytest.approx(apply_contrast(0.5)), 1)


def test_adacad_weighs_by_jensen_shannon_above_its_floor():
    assert apply("adacad")[0] == pytest.approx(apply_contrast(distance.jensenshannon(P, Q) ** 2))
    assert apply("adacad", alpha_floor=0.3)[0] == pytest.approx(apply_contrast(0.3))


def test_kl_contrast_has_the_logits_of_cad_and_the_temperature_of_kl():
    probabilities, temperature = apply("kl_contrast", alpha=0.8, sigma=0.1, temperature=0.5)
    assert probabilities == pytest.approx(apply_contrast(0.8))
    assert temperature == pytest.approx(0.5 * 0.5 ** (stats.entropy(P, Q) / 0.1), rel=1e-5)


def test_entropy_based_temperature():
    expected = 0.6 * 0.8 ** (2 / stats.entropy(P))
    assert apply("entropy", temperature=0.6, theta=2)[1] == pytest.approx(expected)
    assert apply("entropy", p=np.array([1.0, 0, 0]))[1] == 0


@pytest.mark.parametrize("name", guides.GUIDES)
def test_impossible_tokens_stay_impossible_and_give_no_nan(name):
    probabilities, temperature = apply(name, np.array([0.5, 0.5, 0, 0]), np.array([0.5, 0, 0.5, 0]), sigma=1)
    assert probabilities[2:].tolist() == [0, 0]
    assert probabilities.sum() == pytest.approx(1) and 0 <= temperature <= 1


def test_a_misspelt_guide_lists_the_valid_ones():
    with pytest.raises(KltsError, match=r"did you mean adacad\?\); choose from kl, "):
        guides.find_guide("adacat")
