"""Figures on pairs from held-out images, which training logs as it goes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from a4d_export.network import ResidualNetwork
from a4d_export.tensors import DEVICE
from a4d_export.training.batches import build_batches
from a4d_export.training.pairs import Pair
from a4d_export.training.recipe import RobustRecipe
from a4d_export.training.robust_step import compute_bag_logits, evade_encoder, is_robust_example, sample_attacked_bags

FALSE_ALARM_RATE, MIN_ROW_COUNT = 0.01, 20
EVASION_BOUNDS, EVASION_STEPS, EVASION_PAIR_COUNT = (1, 2, 4), 15, 30


def measure_validation(network: ResidualNetwork, pairs: Sequence[Pair], recipe: RobustRecipe) -> dict[str, object]:
    """Return the percent flagged where 1% of all the clean views are: by tag, and by the robust branch under attack."""
    heads = np.empty((len(pairs), 2, 2))
    with torch.no_grad():
        for indices, batch in build_batches(pairs):
            heads[indices] = network.score_tiles(batch.tiles).heads.view(-1, 2, 2).cpu().numpy()
    sensitive_threshold, robust_threshold = np.quantile(heads[:, 0], 1 - FALSE_ALARM_RATE, axis=0)
    flagged, rows = heads[..., 0] > sensitive_threshold, defaultdict(list)
    for pair, verdicts in zip(pairs, flagged):
        for tag in ("all", *pair.tags):
            rows[tag].append(verdicts)
    rates = {tag: (100 * np.mean(rows[tag], 0)).tolist() for tag in sorted(rows) if len(rows[tag]) >= MIN_ROW_COUNT}
    return {
        "loss": round(float(np.logaddexp(0, heads[..., 0] * (1, -1)).mean()), 4),
        "threshold": round(float(sensitive_threshold), 2),
        "attacked": {tag: round(rate[1], 1) for tag, rate in rates.items() if not tag.startswith("source")},
        "clean": {tag: round(rate[0], 1) for tag, rate in rates.items() if rate[0]},
        "robust": _measure_evasion(network, pairs, robust_threshold, recipe),
    }


def _measure_evasion(
    network: ResidualNetwork, pairs: Sequence[Pair], threshold: float, recipe: RobustRecipe
) -> dict[str, float]:
    examples = [pair for pair in pairs if is_robust_example(pair, recipe)][:EVASION_PAIR_COUNT]
    if not examples:
        return {}
    tiles, context, _ = sample_attacked_bags(rng := np.random.default_rng(0), examples, recipe)
    encoder, rates = network.robust.encoder, {}
    for bound in EVASION_BOUNDS:
        bounds = torch.full(tiles.shape[:2], bound, device=DEVICE)
        evading = evade_encoder(rng, encoder, tiles, context, bounds, EVASION_STEPS, 0)
        logits = compute_bag_logits(encoder, evading.round(), context)
        rates[f"bound {bound}"] = round(100 * float((logits > threshold).float().mean()), 1)
    return rates
