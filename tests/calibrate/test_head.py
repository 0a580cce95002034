"""The head and the ranking, on simulated features."""

import numpy as np
import pytest

from a4d.backends.onnx_runtime import open_session
from a4d.model.graph import make_batched_value_info, make_model
from a4d_calibrate.fitting import compute_clean_scores, fit_head, select_rows
from a4d_calibrate.ranking import build_ranking_nodes

PAPER, FAST, FUSED = ["similarities"], ["residuals"], ["similarities", "consistency", "residuals"]


def draw_features(count, names=FUSED, seed=0):
    """All three have long upper tails, and share a factor, as a grainy image raises every head."""
    rng = np.random.default_rng([count, seed])
    grain = rng.gumbel(size=(count, 1))
    features = {
        "similarities": 0.2 + 0.01 * (rng.normal(size=(count, 10)) + rng.gumbel(size=(count, 1)) + 0.3 * grain),
        "consistency": 0.05 + 0.01 * (rng.gumbel(size=(count, 1)) + 0.3 * grain),
        "residuals": rng.gumbel(size=(count, 2)) + grain - [7, 9],
    }
    return {name: features[name].astype(np.float32) for name in names}


def score_batch(calibration, new, rate, outputs=("score", "p_value", "adversarial")):
    parts, declared = zip(
        fit_head(calibration).build_nodes(), build_ranking_nodes(compute_clean_scores(calibration), rate)
    )
    inputs = [make_batched_value_info(name, values.shape[1]) for name, values in new.items()]
    graph = make_model(list(parts), inputs, [*declared[0], *declared[1]])
    return open_session(graph.SerializeToString(), 1).run(list(outputs), new)


def draw_unequal_features(seed=0):
    return draw_features(3000, FAST, seed) | draw_features(400, FUSED[:2], seed)


def test_the_paper_score_is_pc1_of_standardized_similarities():
    calibration = draw_features(200, PAPER)
    similarities = calibration["similarities"]
    standardized = (similarities - similarities.mean(0)) / similarities.std(0)
    direction = np.linalg.eigh(np.corrcoef(standardized.T))[1][:, -1]
    score, p_value, adversarial = score_batch(calibration, calibration, 0.05)
    assert score == pytest.approx(standardized @ direction * np.sign(direction.sum()), abs=1e-3)
    assert p_value == pytest.approx((1 + (compute_clean_scores(calibration) >= score[:, None]).sum(1)) / 201)
    assert np.array_equal(adversarial, p_value <= 0.05)


def test_the_fast_score_is_the_higher_logit():
    new = draw_features(50, FAST)
    assert np.array_equal(score_batch(draw_features(200, FAST), new, 0.01)[0], new["residuals"].max(1))


@pytest.mark.parametrize("names", [PAPER, FAST, FUSED], ids=["paper", "fast", "fused"])
def test_the_false_alarm_rate_holds_over_calibration_sets(names):
    new = draw_features(3000, names)
    rates = [score_batch(draw_features(199, names, seed), new, 0.02)[2].mean() for seed in range(36)]
    assert np.mean(rates) == pytest.approx(0.02, abs=0.005)  # three standard errors


@pytest.mark.parametrize(("rate", "lowest"), [(0.2, 0.18), (0.01, 0.005), (0.001, 0.0005)])
def test_the_false_alarm_rate_holds_when_clip_has_fewer_images(rate, lowest):
    new = draw_features(5000)
    rates = [score_batch(draw_unequal_features(seed), new, rate)[2].mean() for seed in range(12)]
    assert lowest < np.mean(rates) < rate + 3 * np.sqrt(rate * (1 / 5000 + 1 / 3000 / 12))


def test_consistency_flags_only_at_rates_that_its_images_support():
    new = draw_features(3) | {"consistency": np.full((3, 1), 0.9, np.float32)}
    _, p_value, adversarial = score_batch(draw_unequal_features(), new, 0.01)
    assert adversarial.all() and (p_value > 1 / 401).all()
    assert score_batch(draw_features(3000), new, 0.001)[2].all()


def test_tail_p_value_continues_below_the_smallest_rank():
    calibration = draw_features(500, FAST)
    new = {"residuals": calibration["residuals"][0] + np.arange(90, dtype=np.float32)[:, None]}
    p_value, tail = score_batch(calibration, new, 0.01, ["p_value", "tail_p_value"])
    in_range = p_value > p_value.min()
    assert in_range.any() and np.array_equal(tail[in_range], p_value[in_range])
    assert (np.diff(tail) <= 0).all() and tail[-1] < p_value[-1] / 1000


def test_nan_feature_is_flagged():
    new = select_rows(draw_features(10), np.zeros(4, int))
    new["similarities"][0, 0] = new["residuals"][1, 1] = new["consistency"][2, 0] = np.nan
    assert score_batch(draw_unequal_features(), new, 0.01)[2].tolist() == [True, True, True, False]
