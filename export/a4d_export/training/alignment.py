"""Puts the robust branch's logit on the scale of the sensitive branch's, so that their maximum is one score."""

import numpy as np
import torch

from a4d.image.resize import resize_with_pillow
from a4d.model.false_alarm import DEFAULT_FALSE_ALARM
from a4d_export.network import ResidualNetwork
from a4d_export.tensors import DEVICE
from a4d_export.training.corpus import Corpus
from a4d_export.training.pairs import build_tiles
from a4d_export.training.recipe import Recipe

REFERENCE_RATE = 0.1


@torch.no_grad()
def align_branches(rng: np.random.Generator, network: ResidualNetwork, corpus: Corpus, recipe: Recipe) -> None:
    """Match two quantiles of the branches' logits on unedited clean images, every third of them resized to 224.

    The sensitive logit is first shifted so that 1% of those images exceed zero, which `a4d calibrate` relies on.
    """
    rows = []
    for index in range(recipe.alignment_image_count):
        pixels = corpus.sample_image(rng)[1]
        tiles = build_tiles(pixels if index % 3 else resize_with_pillow(pixels, "squash"))
        rows.append(network.score_tiles(tiles.to(DEVICE).float()).heads[0].cpu().numpy())
    rates = np.array([DEFAULT_FALSE_ALARM, REFERENCE_RATE])
    share, (sensitive, robust) = recipe.robust_false_alarm_share, np.transpose(rows)
    shift = np.quantile(sensitive, 1 - DEFAULT_FALSE_ALARM)
    network.sensitive.output.bias.sub_(float(shift))
    targets, actual = np.quantile(sensitive - shift, 1 - rates * (1 - share)), np.quantile(robust, 1 - rates * share)
    scale = np.ptp(targets) / np.ptp(actual) if np.ptp(actual) else 1.0  # the quantiles of a tiny corpus are tied
    network.robust.scale.fill_(scale)
    network.robust.offset.fill_(targets[0] - scale * actual[0])
