"""Writes attacked images as PNGs, with a manifest of what each attack did to the prediction."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from a4d.errors import A4dError, ImageError
from a4d.image.resize import SIZE
from a4d.progress import track_progress
from a4d.storage import derive_file_name, read_text_lines, write_atomically
from a4d_eval.attacks.classifiers import Classifier, load_classifier
from a4d_eval.attacks.delivery import paste_into_canvases, read_attack_input
from a4d_eval.attacks.registry import Attack
from a4d_eval.attacks.sets import make_attack_set
from a4d_eval.budgets import Budget
from a4d_eval.cache import CHUNK_SIZE
from a4d_eval.detector_under_test import DetectorUnderTest

MANIFEST = "manifest.jsonl"
Row = dict[str, object]


def write_attacked_images(
    paths: Sequence[str],
    attack: Attack,
    classifier_name: str,
    directory: Path,
    budget: Budget,
    eps: float,
    seed: int = 0,
    detector: Path | None = None,
    target_class: int | None = None,
    input_size: int | None = None,
) -> list[Row]:
    """Return one row for each input, in order. Each image is first resized to the size at which it is attacked."""
    if attack.needs_detector and not detector:
        raise A4dError("the adaptive attack needs the detector that it is to evade; give --detector FILE")

    if target_class is not None and not attack.supports_target:
        raise A4dError(f"{attack.title} takes no target class; omit --target, or choose an attack such as pgd")

    directory.mkdir(parents=True, exist_ok=True)
    existing = _read_existing_rows(directory)
    classifier = load_classifier(
        classifier_name, size=input_size if attack.classifier_size in (SIZE, None) else attack.classifier_size
    )
    attack = attack.fit_to_input_size(classifier.input_size)
    if target_class is not None and not 0 <= target_class < (class_count := _count_classes(classifier)):
        raise A4dError(f"--target {target_class} is not a class of {classifier.name}, which has 0 to {class_count - 1}")
    if attack.classifier_size is None and classifier.is_timm_model and not classifier.accepts_any_size:
        raise A4dError(f"{classifier.name} has a fixed input size, so it cannot see every pixel; choose a CNN")
    classifier = classifier.replace_resize(attack.classifier_size, attack.antialias)
    white_box = (
        DetectorUnderTest("", detector).build_white_box(budget.bfloat16) if detector and attack.needs_detector else None
    )
    rows: list[Row] = [{"source": path} for path in paths]
    starts = range(0, len(rows), CHUNK_SIZE)
    for start in track_progress(starts, len(starts), f"{attack.title}, in batches of {CHUNK_SIZE}"):
        readable, clean = [], []
        for row in rows[start : start + CHUNK_SIZE]:
            try:
                clean.append(read_attack_input(attack, str(row["source"])))
                readable.append(row)
            except ImageError as error:
                row |= {"status": "error", "error": str(error)}
        if not readable:
            continue
        attack_set = make_attack_set(
            attack, classifier, np.stack(clean), budget, eps, seed + start, white_box, target_class
        )
        images = paste_into_canvases(attack, attack_set.attacked, [str(row["source"]) for row in readable])
        for index, row in enumerate(readable):
            name = derive_file_name(str(row["source"]), ".png")
            Image.fromarray(images[index]).save(buffer := io.BytesIO(), "PNG")
            write_atomically(directory / name, buffer.getbuffer())
            row |= {
                "status": "ok",
                "file": name,
                "attack": attack.title,
                "classifier": classifier.name,
                "clean_prediction": None if attack.check_success else int(attack_set.clean_predictions[index]),
                "attacked_prediction": None if attack.check_success else int(attack_set.attacked_predictions[index]),
                **({} if target_class is None else {"target_class": target_class}),
                "success": bool(attack_set.success[index]),
                "largest_change": int(np.abs(attack_set.attacked[index].astype(np.int16) - clean[index]).max()),
            }
    written = {row.get("file") for row in rows}
    kept = [row for row in existing if row["file"] not in written]
    write_atomically(directory / MANIFEST, "".join(json.dumps(row) + "\n" for row in kept + rows).encode())
    return rows


def _count_classes(classifier: Classifier) -> int:
    return classifier.compute_logits(np.zeros((1, SIZE, SIZE, 3), np.uint8)).shape[1]


def _read_existing_rows(directory: Path) -> list[Row]:
    if not (directory / MANIFEST).exists():
        return []
    try:
        rows = [json.loads(line) for line in read_text_lines(directory / MANIFEST)]
        return [row for row in rows if row["status"] == "ok" and (directory / row["file"]).exists()]
    except (ValueError, TypeError, KeyError):
        raise A4dError(f"{directory / MANIFEST}: not an a4d manifest; choose another directory") from None
