"""Every setting of a training run. It is stored with the weights.

A float is a probability unless its comment or name says otherwise. A dictionary gives the relative weight of each
alternative, and a pair is a range. Amplitudes are root mean squares (RMS) in 8-bit levels.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

Range = tuple[float, float]


def _declare_weights(**weights: float) -> Any:
    return field(default_factory=lambda: dict(weights))


@dataclass(frozen=True)
class PatternRecipe:
    """How the bank of perturbation patterns is optimized on surrogate classifiers."""

    batch_count: int = 120
    batch_size: int = 3
    sources: tuple[str, ...] = ("nips17",)
    sizes: dict[str, float] = _declare_weights(input=0.72, small=0.1, large=0.18)
    resize_modes: dict[str, float] = _declare_weights(bilinear=0.65, bicubic=0.3, nearest=0.05)
    updates: dict[str, float] = _declare_weights(sign=0.72, normalized=0.1, adam=0.18)
    losses: dict[str, float] = _declare_weights(untargeted=0.42, targeted=0.2, embedding=0.24, early_features=0.14)
    step_counts: tuple[tuple[int, float], ...] = ((1, 0.1), (3, 0.12), (6, 0.28), (10, 0.4), (30, 0.1))
    antialias: float = 0.6
    unbounded: float = 0.06
    momentum: float = 0.3
    random_start: float = 0.6
    gradient_blur: float = 0.14
    random_zoom: float = 0.15
    achromatic: float = 0.14
    grey_photo_if_achromatic: float = 0.5
    other_image_as_target: float = 0.5


@dataclass(frozen=True)
class OriginalRecipe:
    """How a clean image is made from a source image, before any attack."""

    drawing: float = 0.04
    scanned_drawing: float = 0.0  # of the drawings
    framings: dict[str, float] = _declare_weights(input=0.42, thumbnail=0.08, native=0.35, resized=0.11, upscaled=0.04)
    thumbnail_sides: tuple[int, ...] = (28, 32, 32, 32, 48, 64, 64, 64, 96, 128)
    large: float = 0.14  # of the native, resized and upscaled framings
    native_input: float = 0.12  # a 224-pixel image is a crop, not a reduction
    resizers: dict[str, float] = field(
        default_factory=lambda: {
            "Pillow bicubic": 5.0,
            "Pillow bilinear": 2.0,
            "Pillow Lanczos": 1.0,
            "Pillow nearest": 1.8,
            "OpenCV linear": 2.0,
            "OpenCV cubic": 0.8,
            "OpenCV area": 1.0,
            "OpenCV Lanczos": 0.4,
        }
    )
    flip: float = 0.5
    channel_permutation: float = 0.1
    colour_cast: float = 0.05
    saturation: float = 0.1
    brightness: float = 0.12
    noises: dict[str, float] = _declare_weights(
        none=0.84, camera=0.035, white=0.05, film=0.055, speckle=0.008, impulse=0.012
    )
    edge_aware_demosaicing: float = 0.5
    chroma_denoising: float = 0.6
    grey: float = 0.1
    filters: dict[str, float] = _declare_weights(none=0.89, unsharp_mask=0.06, sharpen_kernel=0.015, blur=0.035)
    palettes: dict[str, float] = _declare_weights(none=0.935, web=0.028, bilevel=0.003, dithered=0.022, plain=0.012)
    median_cut: float = 0.3
    normal_map: float = 0.015
    compressed: float = 0.1


@dataclass(frozen=True)
class HandlingRecipe:
    """The chain of steps that both images of a pair go through, in this order."""

    untouched: float = 0.3  # skips every step
    first_compression: float = 0.36
    rescale: float = 0.27
    integer_scale: float = 0.35
    scales: Range = (0.5, 3.0)
    crop: float = 0.27
    framings: dict[str, float] = _declare_weights(none=0.65, border=0.08, letterbox=0.02, page=0.14, photo=0.11)
    min_pasted_side: int = 160
    full_hd_canvas: float = 0.08
    second_compression: float = 0.2
    pasted_compression: float = 0.4  # replaces the former after pasting
    webp: float = 0.07
    low_quality: float = 0.35
    full_chroma: float = 0.15
    clip_resize: float = 0.1  # the view uses the resize of files with CLIP


@dataclass(frozen=True)
class AttackRecipe:
    """How the attacked image of a pair is made."""

    kinds: dict[str, float] = _declare_weights(
        matched=0.06,
        transferred=0.55,
        enlarged=0.08,
        cloak=0.03,
        synthetic=0.16,
        stripes=0.03,
        patch=0.09,
        scaling=0.12,
    )
    variants: dict[str, float] = _declare_weights(none=0.62, achromatic=0.19, random_start=0.16, edges=0.03)
    achromatic_on_grey: float = 0.35
    pattern_transposition: float = 0.3
    pattern_channel_permutation: float = 0.15
    thumbnail_pattern: float = 0.5
    saturated_enlargement: float = 0.5
    local_cloak: float = 0.4
    synthetic_white: float = 0.6
    synthetic_binary: float = 0.5
    synthetic_band_pass: float = 0.3
    vertical_stripes: float = 0.8
    white_noise_patch: float = 0.4
    translucent_patch: float = 0.25
    scaling_filters: dict[str, float] = _declare_weights(nearest=0.34, linear=0.33, cubic=0.33)
    scaling_integer_factor: float = 0.7
    scaling_text: float = 0.65
    # An attack is no weaker than the root sum of squares of those that apply: a fainter one could not be learned.
    min_amplitudes: dict[str, float] = _declare_weights(
        input=1.1, native=1.7, thumbnail=4.0, achromatic=4.2, synthetic=2.3, cloak=2.5, noisy=4.0,
        palette=6.0, random_start=1.0, unsharp_mask=2.5, sharpen_kernel=3.0, rescaled=3.2, reduced=4.5, pasted=3.0,
        compressed=4.4, strongly_compressed=4.4,
    )  # fmt: skip
    smooth_min_amplitude: float = 3.0  # a further term for a smooth perturbation
    max_amplitude: float = 15.0
    extreme: float = 0.08
    extreme_amplitudes: Range = (12.0, 90.0)
    amplitude_skew: float = 1.4  # an exponent; above 1, it favours weak attacks


@dataclass(frozen=True)
class PairRecipe:
    originals: OriginalRecipe = field(default_factory=OriginalRecipe)
    handling: HandlingRecipe = field(default_factory=HandlingRecipe)
    attacks: AttackRecipe = field(default_factory=AttackRecipe)
    originals_by_kind: dict[str, OriginalRecipe] = field(default_factory=dict)  # for attacks that need other sizes


@dataclass(frozen=True)
class BranchRecipe:
    """The settings that each branch has. The defaults are those of the sensitive branch."""

    pairs: PairRecipe = field(default_factory=PairRecipe)
    pairs_per_round: int = 400
    replay_rounds: int = 32  # the most recent rounds, whose pairs stay in memory
    learning_rate: float = 0.005
    false_positive_cost: float = 4.0
    min_priority: float = 0.08  # a pair is replayed in proportion to this plus its last loss, up to 1
    new_pair_loss: float = 1.0  # assumed until a pair is drawn


@dataclass(frozen=True)
class Stage:
    """The steps of one round. Each reads up to `tile_count` tiles of a view, and `block_count` blocks of a tile."""

    start: float  # the fraction of the rounds after which this stage begins
    step_count: int
    pairs_per_step: int
    tile_count: int
    block_count: int


@dataclass(frozen=True)
class SensitiveRecipe(BranchRecipe):
    """The optimization of the sensitive branch."""

    stages: tuple[Stage, ...] = (
        Stage(start=0.0, step_count=130, pairs_per_step=80, tile_count=5, block_count=14),
        Stage(start=0.5, step_count=80, pairs_per_step=40, tile_count=512, block_count=16),
        Stage(start=0.75, step_count=44, pairs_per_step=36, tile_count=512, block_count=49),
    )
    tile_loss_weight: float = 0.3
    screen_loss_weight: float = 0.15


def _build_strong_pair_recipe() -> PairRecipe:
    """Strong attacks that are neither compressed nor rescaled.

    An evading attack resembles sensor noise or dithering. If those were more frequent here than among real images, the
    branch would learn to pass it.
    """
    return PairRecipe(
        OriginalRecipe(
            framings={"input": 0.52, "thumbnail": 0.06, "native": 0.35, "resized": 0.06, "upscaled": 0.01},
            large=0.03,
            native_input=0.04,
            noises={"none": 0.97, "white": 0.02, "film": 0.01},
            palettes={"none": 0.965, "web": 0.02, "bilevel": 0.002, "dithered": 0.013},
        ),
        HandlingRecipe(
            first_compression=0, rescale=0, framings={"none": 0.92, "border": 0.08}, second_compression=0, clip_resize=0
        ),
        AttackRecipe(
            kinds={"matched": 0.08, "transferred": 0.76, "synthetic": 0.13, "stripes": 0.03},
            variants={"none": 0.9, "random_start": 0.1},
            achromatic_on_grey=0,
            min_amplitudes={"input": 5.0, "native": 5.0, "thumbnail": 5.0},
            extreme=0.03,
            amplitude_skew=0.8,
        ),
    )


@dataclass(frozen=True)
class RobustRecipe(BranchRecipe):
    """The optimization of the robust branch, and the attacker that it is trained against."""

    pairs: PairRecipe = field(default_factory=_build_strong_pair_recipe)
    pairs_per_round: int = 80
    replay_rounds: int = 100
    learning_rate: float = 0.004
    min_priority: float = 0.05
    new_pair_loss: float = 0.5
    step_count: int = 80  # in each round
    tile_count: int = 2  # in a bag
    block_count: int = 20  # of each tile
    attacked_bag_count: int = 28
    clean_bag_count: int = 64
    attack_steps: int = 6
    relative_bounds: Range = (0.15, 0.4)  # of the tile's amplitude
    max_bound: float = 4.0  # in levels
    random_start: float = 0.5


def _build_tuning_pair_recipe() -> PairRecipe:
    """These pairs set the logit's priors: less simulated noise, and faint attacks only where they can be detected."""
    originals = OriginalRecipe(
        drawing=0.05,
        scanned_drawing=0.5,
        framings={"input": 0.47, "thumbnail": 0.1, "native": 0.33, "resized": 0.07, "upscaled": 0.03},
        thumbnail_sides=(28, 32, 32, 48, 64, 64, 80, 96, 128, 160, 180, 200),
        native_input=0.05,
        noises={"none": 0.91, "camera": 0.008, "white": 0.045, "film": 0.022, "speckle": 0.005, "impulse": 0.01},
        palettes={"none": 0.933, "web": 0.028, "bilevel": 0.002, "dithered": 0.02, "plain": 0.017},
    )
    attacks = AttackRecipe()
    floors = {"input": 1.2, "random_start": 0.6, "achromatic": 4.6, "rescaled": 4.0}
    return PairRecipe(
        originals,
        HandlingRecipe(
            untouched=0.36,
            rescale=0.2,
            framings={"none": 0.58, "border": 0.06, "letterbox": 0.02, "page": 0.16, "photo": 0.18},
            min_pasted_side=140,
            second_compression=0.15,
            pasted_compression=0.3,
        ),
        replace(
            attacks,
            kinds=attacks.kinds
            | {"enlarged": 0.06, "cloak": 0.02, "synthetic": 0.1, "patch": 0.05, "bare_patch": 0.025, "scaling": 0.09},
            variants={"none": 0.48, "achromatic": 0.2, "random_start": 0.3, "edges": 0.02},
            achromatic_on_grey=0.6,
            min_amplitudes=attacks.min_amplitudes | floors | {"compressed": 5.0, "strongly_compressed": 6.0},
            amplitude_skew=2.0,
        ),
        {
            "scaling": replace(originals, framings={"native": 0.6, "upscaled": 0.4}, large=0.55),
            "bare_patch": replace(originals, framings={"thumbnail": 1.0}),
        },
    )


@dataclass(frozen=True)
class TuningRecipe(SensitiveRecipe):
    """The second phase of the sensitive branch. It adds the tuning sources, and favours the hardest clean images."""

    pairs: PairRecipe = field(default_factory=_build_tuning_pair_recipe)
    learning_rate: float = 0.003
    stages: tuple[Stage, ...] = (
        Stage(start=0.0, step_count=40, pairs_per_step=52, tile_count=512, block_count=24),
        Stage(start=0.6, step_count=26, pairs_per_step=56, tile_count=512, block_count=49),
    )
    hard_image_share: float = 0.12  # the images with the highest logits after the previous phase
    hard_image_weight: int = 5  # each is drawn this many times as often as another image of its source
    # The final weights are this fraction of the way from the previous phase's to the tuned ones. That lowers the most
    # extreme clean logits, which set the threshold at small false-alarm rates.
    interpolation: float = 0.65


def _build_refinement_pair_recipe() -> PairRecipe:
    """The tuning pairs with mosaics, and with fainter compressed and achromatic attacks."""
    pairs = _build_tuning_pair_recipe()
    framings = pairs.originals.framings | {"native": 0.31, "mosaic": 0.035}
    originals = replace(pairs.originals, framings=framings, colour_cast=0.08, saturation=0.15)
    floors = {"compressed": 4.0, "strongly_compressed": 4.6, "achromatic": 4.2, "rescaled": 3.6}
    scaling_originals = replace(originals, framings={"native": 0.45, "upscaled": 0.25, "mosaic": 0.3}, large=0.55)
    return PairRecipe(
        originals,
        replace(pairs.handling, pasted_compression=0.4),
        replace(pairs.attacks, min_amplitudes=pairs.attacks.min_amplitudes | floors),
        pairs.originals_by_kind | {"scaling": scaling_originals},
    )


@dataclass(frozen=True)
class RefinementRecipe(TuningRecipe):
    """The third phase of the sensitive branch. It adds the refinement sources, and mines the hard images again."""

    pairs: PairRecipe = field(default_factory=_build_refinement_pair_recipe)
    pairs_per_round: int = 300
    replay_rounds: int = 40
    learning_rate: float = 0.0022
    stages: tuple[Stage, ...] = (
        Stage(start=0.0, step_count=28, pairs_per_step=52, tile_count=512, block_count=24),
        Stage(start=0.5, step_count=18, pairs_per_step=56, tile_count=512, block_count=49),
    )
    interpolation: float = 0.8


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    rounds: int = 150  # of each phase
    validation_pair_count: int = 1000
    validation_interval: int = 25  # in rounds
    validation_image_step: int = 12  # every 12th source image is held out
    alignment_image_count: int = 2000
    robust_false_alarm_share: float = 0.4  # of the false alarms on the training images, which include very noisy ones
    warm_up_rounds: float = 1.0
    decay_fraction: float = 0.6
    weight_decay: float = 0.02
    patterns: PatternRecipe = field(default_factory=PatternRecipe)
    sensitive: SensitiveRecipe = field(default_factory=SensitiveRecipe)
    tuning: TuningRecipe = field(default_factory=TuningRecipe)
    refinement: RefinementRecipe = field(default_factory=RefinementRecipe)
    robust: RobustRecipe = field(default_factory=RobustRecipe)

    def to_json(self) -> str:
        return json.dumps(asdict(self))
