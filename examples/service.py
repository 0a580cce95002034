"""A classifier behind a4d: `python examples/service.py`, then POST an image to /classify."""

import argparse
import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import timm
import torch
from fastapi import FastAPI, Request

import a4d
from a4d.server import UPLOAD_LIMITS
from a4d.server.app import create_app
from a4d.server.runner import run_server

Classify = Callable[[np.ndarray], int]


def load_timm_classifier(name: str) -> Classify:
    model: Any = timm.create_model(name, pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))

    @torch.inference_mode()
    def classify(pixels: np.ndarray) -> int:
        return int(model(((torch.tensor(pixels) / 255 - mean) / std).permute(2, 0, 1)[None]).argmax())

    return classify


def add_routes(app: FastAPI, classify: Classify) -> None:
    classifier_thread = ThreadPoolExecutor(1)

    @app.post("/classify")
    async def classify_upload(request: Request) -> dict[str, Any]:
        """The classifier gets the scored pixels, and only if they are clean."""
        async with app.state.uploads.accept_upload(request) as upload:
            result, pixels = await upload.score_image(await upload.read_body())
            label = (
                None if result.adversarial else await asyncio.wrap_future(classifier_thread.submit(classify, pixels))
            )
            return result.to_dict() | {"label": label}

    @app.post("/score")
    async def score_body(request: Request) -> dict[str, Any]:
        async with app.state.uploads.accept_upload(request) as upload:
            return (await upload.score_image(await upload.read_body()))[0].to_dict()

    @app.get("/health")
    async def describe_service() -> dict[str, str]:
        detector = app.state.uploads.detector
        return {"status": "ok", "method": detector.metadata.method, "backend": detector.backend}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a detector file (default: the bundled detector)")
    parser.add_argument("--classifier", default="resnet34.a1_in1k", help="a timm model that takes 224x224 pixels")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-bytes", type=int, default=25_000_000, help="of one upload")
    parser.add_argument("--max-requests", type=int, default=64, help="in progress at once")
    options = parser.parse_args()
    try:
        with a4d.Detector(options.model, limits=replace(UPLOAD_LIMITS, max_bytes=options.max_bytes)) as detector:
            app = create_app(detector, expose_scores=True, max_requests=options.max_requests)
            add_routes(app, load_timm_classifier(options.classifier))
            run_server(app, options.host, options.port)
    except a4d.A4dError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
