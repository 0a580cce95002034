"""AU-ROC on Tiny-ImageNet as published in "A Classifier-Agnostic Zero-Shot Adversarial Attack Detection via CLIP"."""

# The columns are FGSM, PGD, AutoAttack, BIM, CW, DeepFool and Square.
PUBLISHED: dict[tuple[str, str], tuple[float | None, ...]] = {
    ("Wide-ResNet", "paper"): (99.64, 99.67, 99.75, 99.44, 78.03, 77.55, 93.61),
    ("Wide-ResNet", "MAD"): (85.80, 79.08, 82.36, 62.94, 50.02, 49.98, 81.45),
    ("Wide-ResNet", "Wavelet"): (99.64, 97.43, 97.68, 82.88, 50.48, 50.11, 70.28),
    ("Wide-ResNet", "Mahalanobis"): (67.10, 99.91, 99.24, 99.76, 55.26, 55.44, 62.08),
    ("Wide-ResNet", "Mahalanobis*"): (67.10, 82.91, 81.60, 78.64, 54.65, 55.10, 50.02),
    ("ResNet34", "paper"): (94.70, 98.01, 96.79, 96.27, 86.27, 85.64, 95.57),
    ("ResNet34", "MAD"): (85.55, 78.85, 82.20, 63.34, 50.17, 50.00, 82.94),
    ("ResNet34", "Wavelet"): (99.58, 97.42, 97.63, 82.49, 50.46, 50.02, 70.46),
    ("ResNet34", "Mahalanobis"): (91.94, 91.52, 85.05, 77.27, 70.99, 68.58, 67.22),
    ("ResNet34", "Mahalanobis*"): (91.94, 13.14, 29.33, 18.59, 38.57, 38.24, 42.61),
    ("DeiT-Small", "paper"): (99.24, 98.16, 98.39, 97.76, 77.31, 78.62, 97.84),
    ("DeiT-Small", "MAD"): (73.46, 71.07, 85.95, 83.46, 50.68, 50.46, 63.52),
    ("DeiT-Small", "Wavelet"): (95.99, 95.05, 93.69, 90.36, 50.92, 50.62, 56.88),
    ("DeiT-Small", "Mahalanobis"): (61.45, 61.94, None, 62.53, 63.82, 63.55, 69.08),
    ("DeiT-Small", "Mahalanobis*"): (61.45, 60.59, None, 60.51, 47.06, 48.27, 51.92),
    ("ConvNeXt-Tiny", "paper"): (93.80, 95.38, 97.87, 83.18, 62.83, 63.47, 98.24),
    ("ConvNeXt-Tiny", "MAD"): (77.73, 69.64, 72.29, 57.12, 50.10, 50.01, 76.65),
    ("ConvNeXt-Tiny", "Wavelet"): (94.07, 87.33, 87.68, 69.88, 50.39, 50.24, 70.44),
    ("ConvNeXt-Tiny", "Mahalanobis"): (96.46, 97.28, None, 97.65, 74.64, 75.13, 91.98),
    ("ConvNeXt-Tiny", "Mahalanobis*"): (96.46, 98.29, None, 98.27, 59.83, 57.48, 90.25),
    ("DeiT-Small", "Max percentile"): (99.25, 98.54, 98.63, 97.99, 74.70, 76.22, 95.35),
    ("DeiT-Small", "Min percentile"): (93.07, 89.84, 89.73, 85.66, 69.01, 69.75, 88.05),
    ("DeiT-Small", "Mean percentile"): (98.63, 97.44, 97.61, 96.81, 75.19, 76.86, 94.77),
    ("DeiT-Small", "Distance to endpoint"): (93.87, 89.21, 87.79, 82.37, 66.31, 66.78, 85.36),
}
