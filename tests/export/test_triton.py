"""Runs the real Triton server, in the environment of `make triton-environment`, which has the lowest versions."""

import json
import os
import socket
import subprocess
import sysconfig

import pytest

from support import ROOT, add_binary_noise, encode_image, parse_rows, run_cli, run_command

ENVIRONMENT = ROOT / "build" / "triton"
PYTHON, VERSION = ENVIRONMENT / "bin" / "python", sysconfig.get_python_version()
PACKAGES = ENVIRONMENT / "lib" / f"python{VERSION}" / "site-packages"
CLIENT = """
import json, sys, time, numpy, tritonclient.http as triton

client, paths = triton.InferenceServerClient(sys.argv[1], concurrency=32), sys.argv[2:]
for _ in range(200):
    try:
        if client.is_model_ready("a4d"):
            break
    except OSError:
        pass
    time.sleep(0.2)

def send_request(contents):
    image = triton.InferInput("image", [len(contents), 1], "BYTES")
    return client.async_infer("a4d", [image.set_data_from_numpy(numpy.array(contents, object)[:, None])])

def read_response(request):
    try:
        response = request.get_result()
        return {name: response.as_numpy(name).ravel().tolist() for name in ("score", "adversarial")}
    except triton.InferenceServerException as error:
        return str(error)

contents = [open(path, "rb").read() for path in paths]
requests = [send_request(batch) for batch in [contents, [contents[0], b"junk"], *([content] for content in contents)]]
print(json.dumps([*map(read_response, requests), client.get_inference_statistics("a4d")["model_stats"][0]]))
"""
pytestmark = pytest.mark.slow
requires_environment = pytest.mark.skipif(not PYTHON.exists(), reason="run `make triton-environment` first")


def test_package_adds_a_version_and_keeps_the_configuration(model, tmp_path):
    run_cli("package", "--triton", tmp_path)
    (tmp_path / "a4d" / "config.pbtxt").write_text("edited")
    assert run_cli("package", model(), "--triton", tmp_path).returncode == 0
    assert sorted(path.parent.name for path in tmp_path.rglob("detector.onnx")) == ["1", "2"]
    assert (tmp_path / "a4d" / "config.pbtxt").read_text() == "edited"


@requires_environment
def test_triton_serves_encoded_images_in_dynamic_batches(fast, photos, tmp_path):
    images = [*photos[:12], *add_binary_noise(photos[:12])]
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images):
        path.write_bytes(encode_image(image))
    assert run_cli("package", "--triton", tmp_path / "models").returncode == 0
    server_directory = PACKAGES / "pytriton" / "tritonserver"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        server_directory / "bin" / "tritonserver",
        f"--model-repository={tmp_path / 'models'}",
        f"--backend-directory={server_directory / 'backends'}",
        f"--cache-directory={server_directory / 'caches'}",
        *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"),
    ]
    environment = os.environ | {
        "PATH": f"{PYTHON.parent}:{os.environ['PATH']}",  # the backend takes the environment of the first python3
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES / 'nvidia_pytriton.libs'}",
    }
    with subprocess.Popen(command, env=environment) as server:
        try:
            process = run_command(PYTHON, "-c", CLIENT, f"127.0.0.1:{port}", *paths, timeout=200)
        finally:
            server.terminate()
    assert process.returncode == 0, process.stderr
    whole, failed, *singles, statistics = json.loads(process.stdout)
    expected = list(fast.score_many(images))
    assert whole["score"] == pytest.approx([result.score for result in expected], abs=1e-3)
    assert [single["adversarial"] for single in singles] == [[result.adversarial] for result in expected]
    assert "image 1: not an image" in failed
    assert statistics["execution_count"] < len(singles)


@requires_environment
def test_runtime_works_at_the_lowest_versions(fast, photo_directory, tmp_path):
    script = "import numpy, a4d.backends.gpu.tensorrt, cuda.bindings as c; print(numpy.__version__, c.__version__)"
    assert [version[:4] for version in run_command(PYTHON, "-c", script).stdout.split()] == ["1.26", "12.9"]
    rows = parse_rows(run_command(PYTHON, "-m", "a4d", "score", photo_directory, "--format", "jsonl"))
    assert [row["score"] for row in rows] == pytest.approx([fast.score(row["path"]).score for row in rows], abs=1e-3)
    process = run_command(PYTHON, "-m", "a4d", "calibrate", "--clean", photo_directory, "-o", tmp_path / "own.onnx")
    assert "120 own images" in process.stdout, process.stderr
