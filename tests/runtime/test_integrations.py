import numpy as np
import pytest
import torch

import a4d
from support import add_binary_noise


@pytest.fixture(scope="module")
def batch(photos):
    return np.stack([photos[0], add_binary_noise(photos[1])]).transpose(0, 3, 1, 2) / np.float32(255)


def test_guard_returns_logits_and_verdicts_and_passes_gradients(batch):
    classifier = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 224 * 224, 4))
    guard, images = a4d.torch.Guard(classifier), torch.from_numpy(batch).requires_grad_()
    logits, verdicts = guard(images)
    assert torch.equal(logits, classifier(images)) and verdicts.adversarial.tolist() == [False, True]
    assert torch.autograd.grad(logits.sum(), images)[0].any()
    assert torch.equal(guard((images + 0.4 / 255).clamp(0, 1)).logits, logits)  # rounding removes it for both


def test_guard_can_be_compiled(fast, batch):
    guard, images = a4d.torch.Guard(torch.nn.Conv2d(3, 1, 1), fast), torch.from_numpy(batch)
    logits, verdicts = torch.compile(guard, backend="eager")(images)
    assert torch.equal(logits, guard(images).logits) and verdicts.adversarial.tolist() == [False, True]


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x[:, :1].half(), lambda x: (x * 255).round().byte().permute(0, 2, 3, 1)],
    ids=["float", "grey", "uint8"],
)
def test_guard_scores_the_original_batch_and_sanitizes_the_classifier_input(fast, batch, convert):
    images = convert(torch.from_numpy(batch))
    sanitized, verdicts = a4d.torch.Guard(torch.nn.Identity(), fast, sanitize=True)(images)
    assert np.array_equal(verdicts.score, fast.score_batch(images).score)
    assert (sanitized.shape, sanitized.dtype) == (images.shape, images.dtype)
    change = (sanitized.float() - images.float()).abs().mean() / images.float().mean()
    assert 0.01 < change < 0.2


@pytest.mark.slow
def test_art_adapter_flags_an_art_attack(batch):
    from art.attacks.evasion import FastGradientMethod
    from art.defences.detector.evasion import EvasionDetector
    from art.estimators.classification import PyTorchClassifier

    from a4d_eval.attacks.classifiers import load_classifier

    network = load_classifier("ResNet34").network
    classifier = PyTorchClassifier(network, torch.nn.CrossEntropyLoss(), (3, 224, 224), 1000, clip_values=(0, 1))
    images = np.concatenate([batch[:1], FastGradientMethod(classifier, eps=8 / 255).generate(batch[:1])])
    detector = a4d.art.A4dDetector()
    report, is_adversarial = detector.detect(images)
    assert isinstance(detector, EvasionDetector) and is_adversarial.tolist() == [False, True]
    assert np.array_equal(a4d.art.A4dDetector(clip_values=(0, 255)).detect(images * 255)[0]["score"], report["score"])
