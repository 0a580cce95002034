import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis

from a4d_eval.baselines import registry as baselines
from a4d_eval.baselines.mahalanobis import Gaussians
from a4d_eval.reporting import metrics

NOISE = np.random.default_rng(0).normal(128, 10, (200, 200, 3))


def test_mad_of_white_noise():
    # A pixel less the mean of nine has a variance of (8/9)² + 8/81, which is 8/9.
    assert baselines.estimate_mad_sigma(NOISE) == pytest.approx(10 * (8 / 9) ** 0.5, rel=0.01)


def test_wavelet_finds_the_deviation_of_white_noise_on_a_ramp():
    assert baselines.estimate_wavelet_sigma(NOISE + np.arange(200)[:, None, None]) == pytest.approx(10, rel=0.02)


def test_percentiles_match_known_values():
    clean = np.array([[1, 10], [2, 20], [3, 30], [4, 40]])
    assert baselines.compute_percentiles(clean, np.array([[2.5, 45], [0, 15]])).tolist() == [[0.5, 1], [0, 0.25]]


def test_endpoint_matches_known_values():
    assert baselines.score_endpoint_closeness(np.array([[0, 0], [2, 2]]), np.array([[4, 5], [1, 1]])).tolist() == [
        -5,
        0,
    ]


def test_feature_squeezing_matches_known_values():
    def logits(images):  # the probabilities are (1, v) / (1 + v), for the middle pixel's value v
        return np.c_[np.zeros(len(images)), np.log(images[:, 1, 1, 0].astype(float))]

    flat = np.full((3, 3, 3), 9, np.uint8)
    speck = flat.copy()
    speck[1, 1] = 255
    five_bits = 255 / 31
    expected = [2 * (9 / 10 - five_bits / (1 + five_bits)), 2 * (255 / 256 - 9 / 10)]
    assert baselines.score_feature_squeezing(logits, np.stack([flat, speck])) == pytest.approx(expected, abs=1e-5)


def test_mahalanobis_against_scipy():
    rng = np.random.default_rng(0)
    covariance, means = np.array([[4, 1.5], [1.5, 1]]), np.array([[0, 0], [9, -3]])
    labels = np.arange(40_000) % 2
    fitted = Gaussians.fit(rng.multivariate_normal([0, 0], covariance, len(labels)) + means[labels], labels)
    for point in ([2.0, -1.0], [7.0, -1.0]):
        nearest = min(mahalanobis(point, mean, np.linalg.inv(covariance)) for mean in means)
        assert fitted.compute_distance(torch.tensor([point]).to(fitted.means)).item() == pytest.approx(
            nearest**2, rel=0.04
        )


def test_metrics_match_known_values():
    actual = metrics.compute_detection_metrics(np.arange(100.0), np.array([49.0, 96.5, 98.5, 200]))
    assert actual.auroc == pytest.approx((49.5 + 97 + 99 + 100) / 4, abs=0.01)
    assert (actual.count, actual.detection_at_1, actual.detection_at_5) == (4, 50, 75)
    assert 50 < actual.low < actual.auroc < actual.high <= 100
