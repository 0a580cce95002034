"""OpenAI's CLIP through open_clip, and the prompts. Random weights or the wrong activation are errors."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from a4d.errors import A4dError, format_error
from a4d.storage import read_text_lines
from a4d_export.graph.clip_encoder import VisionWeights

CLIP_MODELS = ("ViT-B-32-quickgelu", "ViT-B-16-quickgelu", "ViT-L-14-quickgelu")
PROMPTS = (
    "An image with noise",
    "An image with unnatural texture",
    "An image with digital distortions",
    "An image with corrupted pixels",
    "An image with adversarial perturbations",
    "An image that was modified artificially",
    "An image with strange visual artifacts",
    "An image with high-frequency noise",
    "An image that contains tampering",
    "An image with pixel-level manipulation",
)


def resolve_clip_name(name: str) -> str:
    """Return open_clip's name for `B/32`, `ViT-B/32`, `ViT-B-32` and the like: always the QuickGELU variant."""
    match = re.fullmatch(r"(?:vit[-_ ]?)?([bl])[-/_]?(\d\d)(?:-quickgelu)?", name.strip().lower())
    if not match or (full := f"ViT-{match[1].upper()}-{match[2]}-quickgelu") not in CLIP_MODELS:
        raise A4dError(f"{name!r} is not one of OpenAI's CLIP models B/32, B/16 and L/14")
    return full


@cache
def load_clip(name: str) -> Any:
    import open_clip

    try:
        model = open_clip.create_model(name, pretrained="openai", require_pretrained=True)
    except Exception as error:  # download failures have many types
        raise A4dError(f"cannot load OpenAI's weights for {name}: {format_error(error)}") from error
    check_clip(model)
    return model.eval().requires_grad_(False)


def check_clip(model: Any) -> None:
    """open_clip only logs a warning for either fault."""
    if type(model.visual.transformer.resblocks[0].mlp.gelu).__name__ != "QuickGELU":
        raise A4dError("OpenAI's CLIP weights need the QuickGELU activation; use a model name ending in -quickgelu")
    if abs(model.logit_scale.exp().item() - 100) > 1:  # training raised it from 14.3 to its limit of 100
        raise A4dError("the CLIP model has random weights, not OpenAI's; check that they download")


def load_vision_weights(name: str) -> VisionWeights:
    return {key: value.numpy() for key, value in load_clip(name).visual.state_dict().items()}


def embed_prompts(name: str, prompts: Sequence[str]) -> np.ndarray:
    import open_clip

    tokenizer = open_clip.get_tokenizer(name)
    for prompt in prompts:
        if len(tokenizer.encode(prompt)) > tokenizer.context_length - 2:
            raise A4dError(
                f"the prompt {prompt[:40]!r}... exceeds CLIP's limit of {tokenizer.context_length - 2} tokens"
            )
    return load_clip(name).encode_text(tokenizer(list(prompts)), normalize=True).numpy()


def read_prompts(path: Path) -> list[str]:
    if not (prompts := read_text_lines(path)):
        raise A4dError(f"{path}: no prompts; write one on each line")
    return [" ".join(prompt.split()) for prompt in prompts]
