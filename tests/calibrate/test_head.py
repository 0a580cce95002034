import numpy as np
import pytest

from a4d.backends.onnx_runtime import open_session
from a4d.model.graph import make_batched_value_info, make_model
from a4d_calibrate.fitting import compute_cross_fitted_scores, fit_head, select_rows
from a4d_export.builtin import load_builtin_calibration
from a4d_export.clip import CLIP_MODELS, PROMPTS, embed_prompts
from a4d_export.graph.residual import WEIGHTS_FILE

CLIP_ROW_COUNT = 327  # the rows after these repeat them
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def features():
    return load_builtin_calibration(
        CLIP_MODELS[0], embed_prompts(CLIP_MODELS[0], PROMPTS), WEIGHTS_FILE, False, "squash"
    ).features


def score_batch(calibration, new, rate, outputs=("score", "p_value", "adversarial")):
    builder, declared = fit_head(calibration).build_nodes(compute_cross_fitted_scores(calibration), rate)
    graph = make_model(
        [builder], [make_batched_value_info(name, values.shape[1]) for name, values in new.items()], declared
    )
    return open_session(graph.SerializeToString(), 1).run(list(outputs), new)


def test_the_paper_score_is_pc1_of_standardized_similarities(features):
    calibration = {"similarities": features["similarities"]}
    standardized = (calibration["similarities"] - calibration["similarities"].mean(0)) / calibration[
        "similarities"
    ].std(0)
    direction = np.linalg.eigh(np.corrcoef(standardized.T))[1][:, -1]
    score, p_value, adversarial = score_batch(calibration, calibration, 0.05)
    assert score == pytest.approx(standardized @ direction * np.sign(direction.sum()), abs=1e-3)
    assert p_value == pytest.approx(
        (1 + (compute_cross_fitted_scores(calibration) >= score[:, None]).sum(1)) / (len(score) + 1)
    )
    assert np.array_equal(adversarial, p_value <= 0.05)


@pytest.mark.parametrize(
    ("names", "rate"),
    [(["similarities"], 0.01), (["residuals", "kinds"], 0.01), (["similarities", "residuals", "kinds"], 0.05)],
    ids=str,
)
def test_the_false_alarm_rate_holds_over_resplits(features, names, rate):
    chosen, rng, alarms = {name: features[name] for name in names}, np.random.default_rng(0), []
    for _ in range(49):
        order = rng.permutation(len(features["residuals"]) if "kinds" in names else CLIP_ROW_COUNT)
        alarms.append(score_batch(select_rows(chosen, order[:200]), select_rows(chosen, order[200:]), rate)[2].mean())
    print(f"{names}: asked {rate:.2%}, got {np.mean(alarms):.2%}")
    # Cross-fitting is conservative, since each fold's head is fitted to fewer images than the final one.
    assert rate / 2 < np.mean(alarms) < rate + 3 * np.std(alarms) / 7


def test_default_false_alarm_rate_holds_for_each_kind(features):
    chosen = {name: features[name] for name in ("residuals", "kinds")}
    flagged, kinds = score_batch(chosen, chosen, 0.01)[2], chosen["kinds"].argmax(1)
    rates = [flagged[kinds == kind].mean() for kind in np.flatnonzero(np.bincount(kinds) >= 200)]
    assert len(rates) >= 4 and 0 < max(rates) < 0.03


def test_tail_p_value_continues_below_the_smallest_rank(features):
    new = select_rows(features, np.zeros(60, int))
    new["residuals"] = new["residuals"] + np.arange(60, dtype=np.float32)[:, None]
    p_value, tail = score_batch(features, new, 0.01, ["p_value", "tail_p_value"])
    in_range = p_value > p_value.min()
    assert in_range.any() and np.array_equal(tail[in_range], p_value[in_range])
    assert (np.diff(tail) <= 0).all() and tail[-1] < p_value[-1] / 1000


def test_nan_feature_is_flagged(features):
    new = {name: values[:2].copy() for name, values in features.items()}
    new["similarities"][0, 0] = new["residuals"][1, 1] = np.nan
    assert score_batch(features, new, 0.01)[2].all()
