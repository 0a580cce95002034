"""Runs the Dockerfile's steps without a container, and checks the other deployment files against it."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from a4d.cli import build_parser
from guard_support import make_attacked_photo, make_chat_request, make_pdf_part, make_typeset_pdf
from support import ROOT, assert_usage_error, run_command, start_server

DEPLOY = ROOT / "deploy"


def read_instructions():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(r"^([A-Z]+) +(.*)", text, re.MULTILINE)


def read_image_variables():
    return dict(pair.split("=") for pair in dict(read_instructions())["ENV"].split())


@pytest.mark.slow
def test_the_dockerfiles_steps_give_a_server_that_writes_no_file(tmp_path):
    source, prefix, home = tmp_path / "src", tmp_path / "a4d", tmp_path / "home"
    for directory in (source, home):
        directory.mkdir()
    instructions = [(name, text.replace("/opt/a4d", str(prefix))) for name, text in read_instructions()]
    included = re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    build_environment = os.environ | {"PYTHONPATH": "", "PIP_COMPILE": "0"}  # bytecode only speeds up the start
    for name, text in instructions:
        if name == "COPY" and not text.startswith("--from"):
            *origins, target = text.split()
            for origin in origins:
                assert origin in included
                (shutil.copytree if (ROOT / origin).is_dir() else shutil.copy)(ROOT / origin, source / target)
        elif name == "RUN":
            command = [sys.executable if word == "python" else word for word in shlex.split(text)]
            process = run_command(*command, cwd=source, env=build_environment)
            assert process.returncode == 0, process.stderr
    shutil.rmtree(source)  # the final stage has only the prefix

    for arguments, extra in [
        (["export", "-o", "new.onnx"], "export"),
        (["score", "-", "--backend=openvino"], "openvino"),
    ]:
        process = run_command(prefix / "bin" / "a4d", *arguments, cwd=home, env=build_environment, input="")
        assert_usage_error(process, f".[{extra}]")

    image, installed_files = dict(instructions), set(tmp_path.rglob("*"))
    variables = read_image_variables() | {"A4D_HOST": "127.0.0.1", "A4D_API_KEY": "key", "HOME": home, "TMPDIR": home}
    clean_environment = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
    with start_server(*clean_environment, *json.loads(image["ENTRYPOINT"]), *json.loads(image["CMD"])) as (client, _):
        request = make_chat_request(make_pdf_part(make_typeset_pdf(make_attacked_photo())))
        assert client.post("/v1/guard", json=request, headers={"x-api-key": "key"}).json()["images"][0]["adversarial"]
        assert "Drop files" in client.get("/").text
        probe = json.loads(image["HEALTHCHECK"].partition("CMD")[2])
        health_check = [*clean_environment, f"A4D_PORT={client.base_url.port}", *probe]
        assert run_command(*health_check).returncode == 0
    assert run_command(*health_check).returncode == 1
    assert set(tmp_path.rglob("*")) == installed_files
    assert int(image["USER"].split(":")[0]) > 0


def test_compose_and_kubernetes_files_agree_with_the_image():
    port = read_image_variables()["A4D_PORT"]
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    guard, proxy = services["a4d"], services["litellm"]
    assert Path(DEPLOY, guard["build"]["context"], guard["build"]["dockerfile"]).is_file()
    assert guard["read_only"] and "ports" not in guard and proxy["environment"]["A4D_URL"] == f"http://a4d:{port}"
    required_variables = re.findall(r"os\.environ/(\w+)", (DEPLOY / "litellm" / "config.yaml").read_text())
    assert set(required_variables) <= proxy["environment"].keys()

    deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["ports"][0]["containerPort"] == int(port) and pod["enableServiceLinks"] is False
    assert container["securityContext"]["readOnlyRootFilesystem"] and pod["securityContext"]["runAsNonRoot"]

    options = vars(build_parser(["serve"]).parse_args(["serve"]))
    variables = {*guard["environment"], *(entry["name"] for entry in container["env"])}
    assert variables <= {"A4D_API_KEY", *(f"A4D_{name.upper()}" for name in options)}
