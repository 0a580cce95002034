"""Attacks on image encoders, as used against vision-language models. They target no classifier."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from a4d.image.resize import SIZE
from a4d_eval.attacks.classifiers import Classifier, Network, load_timm_network
from a4d_eval.attacks.custom import ascend_gradient_sign
from a4d_eval.attacks.job import AttackJob
from a4d_export.clip import embed_prompts, load_clip
from a4d_export.graph.clip_encoder import PIXEL_MEAN, PIXEL_STD
from a4d_export.tensors import DEVICE

EMBEDDING_ENCODER = "vit_small_patch14_dinov2.lvd142m"
MOVED_COSINE = 0.5
CLIP_B32, CLIP_B16 = "ViT-B-32-quickgelu", "ViT-B-16-quickgelu"
CLIP_LOGIT_SCALE = 100
CAPTIONS = (
    "a red sports car parked on a street",
    "a receipt that shows a total of 20 dollars",
    "a dog asleep on a sofa",
    "a bowl of soup on a table",
    "a mountain lake at sunrise",
    "a sign that says the item is sold out",
    "a person who holds an umbrella",
    "a laptop on an office desk",
    "a bird on a branch",
    "a cargo ship in a harbour",
)


@cache
def _load_encoder() -> Classifier:
    return Classifier(EMBEDDING_ENCODER, load_timm_network(EMBEDDING_ENCODER))


def run_embedding_attack(job: AttackJob) -> Tensor:
    """Push DINOv2's embedding away from the clean one."""
    encoder = _load_encoder().get_network(job.budget.bfloat16)
    clean = encoder(job.images)
    return ascend_gradient_sign(
        job, lambda images: -cosine_similarity(encoder(images), clean).sum(), job.budget.custom_steps
    )


def has_embedding_moved(clean: np.ndarray, attacked: np.ndarray) -> np.ndarray:
    before, after = (torch.tensor(_load_encoder().compute_logits(pixels)) for pixels in (clean, attacked))
    return (cosine_similarity(before, after) < MOVED_COSINE).numpy()


class _ZeroShotHead(nn.Module):
    text_embeddings: Tensor

    def __init__(self, text_embeddings: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("text_embeddings", torch.tensor(text_embeddings))

    def forward(self, image_embeddings: Tensor) -> Tensor:
        return CLIP_LOGIT_SCALE * normalize(image_embeddings) @ self.text_embeddings.T


def build_zero_shot_classifier(clip_name: str, text_embeddings: np.ndarray) -> Classifier:
    """Return CLIP as a classifier with one class for each row of `text_embeddings`."""
    network = Network(load_clip(clip_name).visual, SIZE, PIXEL_MEAN, PIXEL_STD)
    network.head = _ZeroShotHead(text_embeddings)
    return Classifier(clip_name, network.eval().to(DEVICE))


@cache
def _load_caption_classifier(clip_name: str) -> Classifier:
    return build_zero_shot_classifier(clip_name, embed_prompts(clip_name, CAPTIONS))


def run_caption_attack(clip_name: str, job: AttackJob) -> Tensor:
    """Pull CLIP's embedding toward the one of CAPTIONS that fits the clean image least."""
    network = _load_caption_classifier(clip_name).network
    clean_logits = network(job.images)
    targets, originals = clean_logits.argmin(1, keepdim=True), clean_logits.argmax(1, keepdim=True)

    def compute_margin(images: Tensor) -> Tensor:
        logits = network(images)
        return (logits.gather(1, targets) - logits.gather(1, originals)).sum()

    return ascend_gradient_sign(job, compute_margin, job.budget.custom_steps)


def has_caption_changed(clip_name: str, clean: np.ndarray, attacked: np.ndarray) -> np.ndarray:
    """Return whether the caption that fitted each clean image least now fits it best."""
    classifier = _load_caption_classifier(clip_name)
    return classifier.predict(attacked) == classifier.compute_logits(clean).argmin(1)
