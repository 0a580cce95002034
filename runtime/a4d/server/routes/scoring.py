"""`/v1/score` and `/v1/explain`."""

import io

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from a4d.explain import draw_ranked_heat_map, explain
from a4d.image.data_url import encode_data_url
from a4d.server import schemas
from a4d.server.routes import add_upload_route, format_result
from a4d.server.uploads import UploadService, is_multipart


def add_routes(app: FastAPI, uploads: UploadService, expose_scores: bool) -> None:
    async def score_upload(request: Request) -> JSONResponse:
        """Score the image, PDF or data URL in the body. A multipart form gets a list, with one entry for each part."""
        async with uploads.accept_upload(request) as upload:
            if not is_multipart(request):
                result, _ = await upload.score_image(await upload.read_image())
                return JSONResponse(format_result(result, expose_scores))
            files, entries = await upload.read_files(), []
            for (name, content), result in zip(files, await upload.score_images([content for _, content in files])):
                await upload.log_result(content, result, location=name)
                entries.append({"filename": name} | format_result(result, expose_scores))
            return JSONResponse(entries)

    def draw_heat_map(content: bytes) -> str:
        figure = (explain if expose_scores else draw_ranked_heat_map)(uploads.detector, content)
        figure.save(png := io.BytesIO(), "PNG", compress_level=1)
        return encode_data_url(png.getvalue(), "image/png")

    async def explain_upload(request: Request) -> JSONResponse:
        """Score the image in the body, and draw its heat map."""
        async with uploads.accept_upload(request) as upload:
            result, _ = await upload.score_image(content := await upload.read_image())
            heat_map = await uploads.run_in_thread(await uploads.is_any_expensive([content]), draw_heat_map, content)
            return JSONResponse(format_result(result, expose_scores) | {"heat_map": heat_map})

    score_model = schemas.Verdict | list[schemas.FileVerdict | schemas.FileError]
    add_upload_route(app, "/v1/score", score_upload, schemas.RAW_OR_FORM_BODY, score_model)
    add_upload_route(app, "/v1/explain", explain_upload, schemas.RAW_BODY, schemas.Explanation)
