import csv
import io
import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image

from a4d.escaping import format_csv_line
from a4d.explain import LINE_HEIGHT, MARGIN, PANEL_SIZE, explain
from a4d.storage import write_atomically
from support import (
    A4D,
    add_binary_noise,
    assert_usage_error,
    encode_image,
    load_sample_photo,
    mark_soak,
    parse_rows,
    run_cli,
    save_images,
)

HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def test_scan_prints_one_row_per_image_in_order(model, photos, tmp_path):
    png = encode_image(photos[0])
    files = {"A b é.PNG": png, "broken.jpg": b"junk", "no-suffix": png, "phone": HEIC, "sub/wrong.jpg": png}
    files |= {os.fsdecode(b"z\xff.png"): encode_image(add_binary_noise(photos[0]))}
    (tmp_path / "sub").mkdir()
    for name, content in (files | {".DS_Store": b"\0\0\0\1Bud1", "labels.csv": b"a,b"}).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    process = run_cli("score", model(), tmp_path, tmp_path / "labels.csv", "missing.png", "--format", "jsonl")
    rows = parse_rows(process)
    assert [row["path"] for row in rows] == [str(tmp_path / name) for name in [*files, "labels.csv"]] + ["missing.png"]
    assert [row.get("adversarial") for row in rows] == [False, None, False, None, False, True, None, None]
    assert list(rows[0]) == ["path", "status", "score", "p_value", "adversarial"]
    assert list(rows[1]) == ["path", "status", "error"]
    skipped, summary = process.stderr.splitlines()
    assert (process.returncode, skipped) == (1, "skipped 2 files that are not images")
    assert summary.startswith("images scored: 4, errors: 4, flagged: 1")


def test_exit_status(model, photos, tmp_path):
    clean, attacked = (
        save_images(photos[:1], tmp_path / "clean"),
        save_images(add_binary_noise(photos[:1]), tmp_path / "attacked"),
    )
    assert run_cli("score", model(), clean, attacked).returncode == 0
    assert run_cli("score", model(), clean, "--fail-on-adversarial").returncode == 0
    assert run_cli("score", model(), clean, attacked, "--fail-on-adversarial").returncode == 3
    assert_usage_error(run_cli("score", tmp_path / "none.onnx", clean), "none.onnx", "no such file")
    (tmp_path / "empty").mkdir()
    assert_usage_error(run_cli("score", model(), tmp_path / "empty"), "no images")


def test_file_names_stay_text(model, small_photo_directory, tmp_path):
    names = ["=SUM(1,2).png", "@a;=b.png", "line\nbreak\x1b[2J.png"]
    for name in names:
        shutil.copy(small_photo_directory / "000.png", tmp_path / name)
    table = run_cli("score", model(), *names, cwd=tmp_path).stdout
    assert len(table.splitlines()) == 4 and "\x1b" not in table
    rows = list(csv.DictReader(io.StringIO(run_cli("score", model(), *names, "--format", "csv", cwd=tmp_path).stdout)))
    assert [row["path"] for row in rows] == ["'=SUM(1,2).png", "'@a;=b.png", "line\\nbreak\\x1b[2J.png"]
    assert {row["adversarial"] for row in rows} == {"false"}


@pytest.mark.parametrize("method", ["fast", mark_soak("paper"), "fused"])
def test_explain_writes_distinct_files_for_equal_names(model, photos, tmp_path, method):
    for directory in ("a", "b"):
        save_images(photos[:1], tmp_path / directory)
    process = run_cli(
        "score", model(method), "../a", "../b", "--explain", "why", "--backend", "cpu", cwd=tmp_path / "a"
    )
    assert process.returncode == 0, process.stderr
    assert len(list((tmp_path / "a" / "why").iterdir())) == 2
    assert len(list(tmp_path.rglob("*.png"))) == 4


@pytest.mark.parametrize(("side", "levels"), [(224, 60), (1600, 8)])
def test_heat_map_marks_the_perturbed_region(fast, side, levels):
    patched = load_sample_photo("astronaut", (side, side))
    top, left = round(0.1 * side), round(0.65 * side)
    region = np.s_[top : top + min(side // 4, 224), left : left + min(side // 4, 224)]
    patched[region] = add_binary_noise(patched[region], levels)
    panel_left, panel_top = PANEL_SIZE + 2 * MARGIN, 2 * MARGIN + LINE_HEIGHT
    panel = explain(fast, patched).crop((panel_left, panel_top, panel_left + PANEL_SIZE, panel_top + PANEL_SIZE))
    heat = np.asarray(panel.resize((side, side)), float)
    redness = heat[..., 0] - heat[..., 2]
    assert redness[region].mean() > 30 and redness[side // 2 :].mean() < redness[region].mean() / 5


@pytest.mark.parametrize("ending", ["pipe", "interrupt"])
def test_broken_pipe_or_interrupt_exits_silently(model, photo_directory, ending):
    command = [*A4D, "score", model(), *[photo_directory] * 200, "--format", "jsonl"]

    def restore_sigint_handler():  # a test run in the background inherits it ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, preexec_fn=restore_sigint_handler) as process:
        assert json.loads(process.stdout.readline())["status"] == "ok"
        if ending == "pipe":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            assert all(json.loads(line)["status"] == "ok" for line in process.stdout)
        assert process.stderr.read() == b""
    assert process.returncode == {"pipe": 141, "interrupt": 130}[ending]


def test_info_describes_the_file(model):
    described = json.loads(run_cli("info", model("fused"), "--format", "json").stdout)
    assert (described["method"], described["clip"], len(described["prompts"])) == ("fused", "ViT-B-32-quickgelu", 10)
    assert described["false_alarm"] == 0.01 < described["false_alarm_upper_bound"] < 0.03
    assert "95% confidence" in run_cli("info", model()).stdout


@pytest.mark.slow
def test_crop_mode_matches_torchvision(photos):
    from torchvision import transforms

    from a4d.image.resize import read_first_frame

    steps = transforms.Compose([transforms.Resize(224, Image.Resampling.BICUBIC), transforms.CenterCrop(224)])
    for size in [(500, 333), (301, 640), (224, 229), (60, 90)]:
        image = Image.fromarray(photos[0]).resize(size)
        assert np.array_equal(read_first_frame(image, "crop"), steps(image))


@pytest.mark.slow
def test_an_output_never_replaces_an_input_or_a_special_file(model, photos, tmp_path):
    directory = save_images(photos[:25], tmp_path / "clean")
    photo, prompts, pipe = directory / "000.png", tmp_path / "prompts.txt", tmp_path / "pipe"
    prompts.write_text("noise")
    os.mkfifo(pipe)
    assert_usage_error(
        run_cli("calibrate", model(), "--clean", directory, "--false-alarm", 0.1, "-o", photo), "cannot replace"
    )
    assert_usage_error(run_cli("export", "--prompts", prompts, "-o", prompts), "cannot replace")
    assert_usage_error(run_cli("export", "--method", "fast", "-o", pipe), "not a regular file")
    assert photo.read_bytes().startswith(b"\x89PNG") and prompts.read_text() == "noise" and pipe.is_fifo()


def test_a_replaced_file_stays_private(tmp_path):
    (private := tmp_path / "private").touch(0o600)
    write_atomically(private, b"new")
    assert private.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_empty_directory_name_is_refused(photo_directory, tmp_path):
    assert_usage_error(
        run_cli("export", "--method", "fast", "--clean", "", "-o", tmp_path / "x", cwd=photo_directory), "no such"
    )


def test_a_name_keeps_its_unusual_spaces():
    assert format_csv_line("at 9.41\u202fAM.png") == "at 9.41\u202fAM.png"


def test_scoring_works_with_standard_error_closed(model, small_photo_directory):
    process = run_cli("score", model(), small_photo_directory, "--format", "jsonl", preexec_fn=lambda: os.close(2))
    assert process.returncode == 0 and len(parse_rows(process)) == 7
