import shutil
import subprocess
import sys

import pytest

import a4d
from a4d.cli import build_parser
from a4d.model.bundled import BUNDLED_DETECTOR
from support import A4D, assert_usage_error, parse_rows, run_cli, run_command

(COMMANDS,) = (action.choices for action in build_parser([])._actions if action.dest == "command")


def test_model_is_told_from_an_image_by_its_content(small_photo_directory, tmp_path):
    photo = small_photo_directory / "000.png"
    shutil.copy(BUNDLED_DETECTOR, tmp_path / "detector.png")
    shutil.copy(photo, tmp_path / "photo.onnx")
    expected = a4d.Detector().score(photo).to_dict()
    for arguments in (["photo.onnx", "--format", "jsonl"], ["detector.png", "--format", "jsonl", "photo.onnx"]):
        rows = parse_rows(run_cli("score", *arguments, cwd=tmp_path))
        assert rows == [{"path": "photo.onnx", "status": "ok", **expected}]
    assert_usage_error(run_cli("score", "detector.png", cwd=tmp_path), "at least one image")


def test_dash_reads_an_image_from_stdin(small_photo_directory, tmp_path):
    photo = small_photo_directory / "000.png"
    command = [*A4D, "score", "-", photo, "--format", "jsonl", "--false-alarm", "0.999", "--explain", tmp_path]
    from_stdin, from_path = parse_rows(subprocess.run(command, input=photo.read_bytes(), capture_output=True))
    assert from_stdin.pop("figure") != from_path.pop("figure")
    assert from_stdin == from_path | {"path": "-"} and from_stdin["adversarial"] and len(list(tmp_path.iterdir())) == 2


def test_one_verdict_imports_only_what_it_needs(small_photo_directory):
    script = "import sys, a4d.backends, a4d.cli; a4d.backends._has_bfloat16 = bool; a4d.cli.main(); print(*sys.modules)"
    modules = set(run_command(sys.executable, "-c", script, "score", small_photo_directory / "000.png").stdout.split())
    unneeded = {"openvino", "tqdm", "asyncio", "importlib.metadata", "a4d.cli.serve", "a4d_calibrate", "a4d_eval"}
    assert "onnxruntime" in modules and not modules & unneeded


def test_importing_the_package_defers_numpy_until_a_name_is_used():
    script = (
        "import sys, a4d; print('numpy' in sys.modules, set(a4d.__all__) <= set(dir(a4d))); "
        "from a4d import *; print(Detector.__module__)"
    )
    assert run_command(sys.executable, "-c", script).stdout.split() == ["False", "True", "a4d.detector"]


def test_version():
    assert run_cli("--version").stdout == f"a4d {a4d.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_option_and_its_example_parses(name):
    parser = COMMANDS[name]
    formatter = parser._get_formatter()
    for action in parser._actions:
        assert action.help, action.dest
        if action.option_strings and not action.required and action.dest != "help":
            assert "default" in formatter._expand_help(action), action.dest
    command, *arguments = parser.epilog.splitlines()[1].split()[1:]
    assert command == name and parser.parse_args(arguments)
