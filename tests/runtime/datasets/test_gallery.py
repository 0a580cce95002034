"""Drives the gallery in Chromium, from a file URL as a reviewer opens it."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from a4d.datasets.previews import PREVIEW_SIZE, draw_previews
from shard_support import build_samples, call_cli, call_score, load_rows, read_archive, write_files, write_tar
from support import add_binary_noise, assert_usage_error, load_sample_photo

MARKUP_NAME = "</script><img src=x onerror=\"document.title='injected'\"><!--\udcff.png"


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as opened:
        opened.on("pageerror", errors.append)
        opened.on("dialog", lambda dialog: dialog.accept())
        yield opened
    assert errors == []


def open_gallery(page, *arguments):
    assert call_cli("review", *arguments, "-o", "review").returncode == 0
    page.goto(Path("review/index.html").absolute().as_uri())


def test_reviewer_marks_images_and_filter_honours_the_saved_list(page, images):
    write_tar(Path("data/a.tar"), build_samples(images[:3]) | {MARKUP_NAME: images[4], "bad.png": b"junk"})
    write_files(Path("data"), {"loose/a.png": images[0], "loose/b.png": images[2]})
    call_score("data", "-o", "scores.jsonl")
    flagged = sorted(
        (row for row in load_rows(Path("scores.jsonl")) if row.get("adversarial")), key=lambda r: -r["score"]
    )
    open_gallery(page, "scores.jsonl")
    members = [*(row["member"].replace("\udcff", "\\udcff") for row in flagged), "bad.png"]
    assert page.locator(".name").all_text_contents() == [f"data/a.tar::{member}" for member in members]
    assert page.title() == "a4d review"
    assert (
        page.evaluate("Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))") == [192] * 6
    )
    assert page.locator("#sources td").all_text_contents() == [
        *("data/a.tar", "4", "1", "2", "50.0%"),
        *("data/loose", "2", "0", "0", "0.0%"),
    ]
    assert sum(page.evaluate("[...document.querySelectorAll('.bar')].map(bar => +bar.title.split(': ')[1])")) == 6

    for key in ("d", "k", "k", "u"):
        page.keyboard.press(key)
    page.locator("article").first.get_by_text("Keep").click()
    page.reload()
    assert page.text_content("#progress") == "2 to keep, 0 to drop"
    with page.expect_download() as download:
        page.keyboard.press("s")
    call_cli("filter", "scores.jsonl", "-o", "filtered", "--decisions", download.value.path())
    assert set(read_archive(Path("filtered/a.tar"))) == {*build_samples(images[:3]), MARKUP_NAME}


def test_ten_thousand_entries_are_paged(page):
    rows = ({"member": index, "score": index, "p_value": 0.001, "adversarial": True} for index in range(10_000))
    Path("scores.jsonl").write_text("".join(json.dumps({"path": "gone.tar", "status": "ok"} | r) + "\n" for r in rows))
    open_gallery(page, "scores.jsonl")
    assert page.locator("article").count() == 60 and "No preview" in page.text_content(".previews")
    page.keyboard.press("n")
    assert page.text_content(".selected .name") == "gone.tar::9939"
    page.fill("#page", "999")
    page.press("#page", "Enter")
    assert page.locator(".name").last.text_content() == "gone.tar::0" and page.is_disabled("#next")


def test_region_holds_the_perturbed_pixels_at_their_own_size(detector):
    pixels = load_sample_photo("astronaut", (900, 700))
    pixels[:300, 600:] = add_binary_noise(pixels[:300, 600:], 16)
    previews = draw_previews(detector, pixels)
    region = np.asarray(previews.region)
    top, left = next(
        (top, left)
        for top, left in np.argwhere((pixels == region[0, 0]).all(2))
        if np.array_equal(pixels[top : top + PREVIEW_SIZE, left : left + PREVIEW_SIZE], region)
    )
    assert top + PREVIEW_SIZE / 2 <= 300 and left + PREVIEW_SIZE / 2 >= 600
    assert np.asarray(previews.residual).std() > 40


def test_previews_show_the_perturbed_frame_of_an_animation(detector, clean_pixels):
    frames = [Image.fromarray(pixels) for pixels in (clean_pixels[0], add_binary_noise(clean_pixels[0], 16))]
    frames[0].save("a.png", save_all=True, append_images=[frames[1], frames[0]])
    assert draw_previews(detector, "a.png").region == draw_previews(detector, frames[1]).region


def test_limit_keeps_the_most_suspicious_and_a_changed_image_gets_no_preview(images):
    write_files(Path("data"), {"=a.png": images[1], "b.png": images[4]})
    call_score("data", "-o", "scores.csv")
    call_cli("review", "scores.csv", "-o", "top", "--limit", 1)
    assert len(list(Path("top/images").iterdir())) == 3
    Path("data/b.png").write_bytes(images[0])
    call_cli("review", "scores.csv", "-o", "all")
    assert len(list(Path("all/images").iterdir())) == 3 and "changed since" in Path("all/index.html").read_text()


def test_file_that_is_not_a_scan_is_refused(images):
    write_files(
        Path(), {"table": b"verdict score\nclean 1", "cut": b'{"path": "a', "other": b'{"a": 1}', "png": images[0]}
    )
    for name, cause in [("table", "`path` column"), ("cut", "JSON"), ("other", "row 1"), ("png", "UTF-8")]:
        assert_usage_error(call_cli("review", name, "-o", "review"), name, cause)
    assert not Path("review").exists()
