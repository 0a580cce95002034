"""Runs the docs' own code. A block that cannot run here, such as one for a GPU, is fenced as `console`."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from support import ROOT, mark_soak, run_command

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SLOW_COMMANDS = re.compile(r"a4d (attack|bench|compile|eval|verify)|--ray|ray_scan|a4d_eval|import torch")
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def find_code_blocks(page, *languages):
    actual = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in actual if language in languages]


def list_runnable_pages():
    """The commands that load PyTorch, Ray or TensorRT have tests of their own, so only `make soak` repeats them."""
    for page in PAGES:
        if code := "".join(code for _, code in find_code_blocks(page, *RUNNERS)):
            yield mark_soak(page) if SLOW_COMMANDS.search(code) else page


@pytest.mark.slow
@pytest.mark.parametrize("page", list(list_runnable_pages()), ids=lambda page: page.name)
def test_the_code_on_the_page_runs(page, model, photos, photo_directory, tmp_path):
    if page.name == "cpp.md" and not (ROOT / "build" / "cpp").exists():
        pytest.skip("run `make cpp` first, as `make test` does")
    (tmp_path / "build").mkdir()
    links = {"photos": photo_directory, "detector.onnx": model(), "examples": ROOT / "examples"}
    for name, target in (links | {"build/cpp": ROOT / "build" / "cpp"}).items():
        (tmp_path / name).symlink_to(target)
    Image.fromarray(photos[0]).save(tmp_path / "photo.jpg")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "RAY_ADDRESS": "local"}
    for language, code in find_code_blocks(page, *RUNNERS):
        process = run_command(*RUNNERS[language], code, cwd=tmp_path, env=environment, timeout=600)
        assert process.returncode == 0, code + process.stdout + process.stderr


def test_the_cpp_page_quotes_the_example_that_is_built():
    sources = "".join(path.read_text() for path in (ROOT / "examples" / "cpp").iterdir())
    quoted = [
        line.strip()
        for _, code in find_code_blocks(ROOT / "docs" / "cpp.md", "cpp", "cmake")
        for line in code.splitlines()
    ]
    assert quoted and all(line in sources for line in quoted)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    broken = []
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken.append(f"{target}#{anchor}")
    assert broken == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_api_reference_is_current_and_names_every_argument():
    generator = runpy.run_path(ROOT / "docs" / "generate_api.py")
    assert (ROOT / "docs" / "api.md").read_text() == generator["format_page"](), "run `make api-docs`"
    for name, value in generator["iterate_entries"]():
        assert all(f"{parameter.name}: " in value.__doc__ for parameter in generator["list_parameters"](value)), name
