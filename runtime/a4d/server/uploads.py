"""Receives uploads within bounded time and memory, and scores them while the client stays connected."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from a4d.detector import Detector
from a4d.errors import A4dError, ImageError, OverloadedError, logger
from a4d.guard import RequestError
from a4d.image.arrays import Pixels
from a4d.image.data_url import decode_data_url
from a4d.image.decode import is_expensive
from a4d.image.limits import MAX_CHEAP_FRAMES
from a4d.result import Result
from a4d.server.audit import log_image
from a4d.server.forms import read_form
from a4d.server.metrics import Metrics

UPLOAD_TIMEOUT_SECONDS = 30
# Bodies are buffered. The first bytes of each are exempt from the shared bound, so that small uploads always fit.
EXEMPT_BYTES, MAX_BUFFERED_BODIES = 1_000_000, 4
CLIENT_CLOSED_REQUEST = 499
# Most requests finish sooner than this, and save the cost of a task that watches for a disconnect.
DISCONNECT_WATCH_DELAY_SECONDS = 0.25

Output = TypeVar("Output")


def is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/")


class UploadService:
    """What the requests to one application share. It runs on the event loop's thread."""

    def __init__(self, detector: Detector, max_requests: int) -> None:
        self.detector, self.metrics = detector, Metrics(detector.metadata)
        self.free_request_count = max_requests
        self.free_byte_count = MAX_BUFFERED_BODIES * detector.limits.max_bytes
        self._small_pool = ThreadPoolExecutor(detector.threads + 1, "a4d-server")
        self._large_pool = ThreadPoolExecutor(1, "a4d-server-large")

    async def run_in_thread(self, is_large: bool, function: Callable[..., Output], *arguments: Any) -> Output:
        """Calls on large inputs run one at a time on their own thread, so that they delay no others."""
        pool = self._large_pool if is_large else self._small_pool
        return await asyncio.wrap_future(pool.submit(function, *arguments))

    async def is_any_expensive(self, contents: list[bytes]) -> bool:
        """Whether decoding the readable images `contents` again must not delay other requests."""
        is_many = len(contents) > MAX_CHEAP_FRAMES
        return is_many or await asyncio.to_thread(any, (is_expensive(item, self.detector.limits) for item in contents))

    def build_error(self, status: int, outcome: str, reason: object) -> HTTPException:
        self.metrics.outcomes[outcome].inc()
        return HTTPException(status, str(reason), {"Retry-After": "1"} if status == 503 else None)

    @asynccontextmanager
    async def accept_upload(self, request: Request) -> AsyncIterator["Upload"]:
        """Hold a request slot, and turn each failure inside the context into an HTTP error."""
        if not self.free_request_count:
            raise self.build_error(503, "overloaded", "too many requests are in progress; try again later")
        self.free_request_count -= 1
        upload = Upload(self, request)
        try:
            async with upload.deadline:
                yield upload
        except (ImageError, RequestError) as error:
            raise self.build_error(422, "unreadable", error) from None
        except OverloadedError as error:
            raise self.build_error(503, "overloaded", error) from None
        except A4dError as error:
            logger.error("scoring failed: %s", error)
            raise self.build_error(500, "failed", "scoring failed; see the server's log") from None
        except (TimeoutError, ClientDisconnect):
            if upload.disconnect_watcher:
                raise self.build_error(CLIENT_CLOSED_REQUEST, "cancelled", "the client disconnected") from None
            reason = f"the upload did not arrive within {UPLOAD_TIMEOUT_SECONDS} seconds"
            raise self.build_error(408, "incomplete", reason) from None
        finally:
            self.free_request_count += 1
            self.free_byte_count += upload.reserved_byte_count
            if upload.disconnect_watcher:
                upload.disconnect_watcher.cancel()


class Upload:
    """One request. `deadline` first bounds the arrival of its body, and then expires if the client disconnects."""

    def __init__(self, service: UploadService, request: Request) -> None:
        self._service, self._request = service, request
        self.deadline = asyncio.timeout(UPLOAD_TIMEOUT_SECONDS)
        self.disconnect_watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self.reserved_byte_count = 0
        self.request_id: str = request.scope["request_id"]

    async def read_body(self) -> bytes:
        if is_multipart(self._request):
            reason = "this route takes no form; send the content itself as the body, as curl's --data-binary does"
            raise self._service.build_error(415, "unreadable", reason)
        return b"".join([chunk async for chunk in self._stream_body()])

    async def read_image(self) -> bytes:
        """Return the encoded image in the body, which may be a data URL."""
        return _unwrap_data_url(await self.read_body())

    async def read_files(self) -> list[tuple[str, bytes]]:
        """Return the name and content of each part of a multipart form."""
        return await read_form(self._request.headers["content-type"], self._stream_body())

    async def score_image(self, content: bytes) -> tuple[Result, Pixels]:
        """Score the request's only image, and log it if it is flagged or unreadable."""
        try:
            result, pixels = await self._score_content(content)
        except ImageError as error:
            await self.log_result(content, Result(error=str(error)))
            raise
        await self.log_result(content, result)
        return result, pixels

    async def score_images(self, contents: list[bytes]) -> list[Result]:
        """An unreadable image gets an error result. A request takes no more of the queue than the detector can run."""
        concurrency = asyncio.Semaphore(self._service.detector.concurrency)

        async def score_or_report(content: bytes) -> Result:
            try:
                async with concurrency:
                    return (await self._score_content(content))[0]
            except ImageError as error:
                self._service.metrics.outcomes["unreadable"].inc()
                return Result(error=str(error))

        if len(contents) == 1:
            return [await score_or_report(contents[0])]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(score_or_report(content)) for content in contents]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def log_result(self, content: bytes | None, result: Result, **fields: str) -> None:
        if result.error or result.adversarial:
            route = self._request.scope["path"]
            await asyncio.to_thread(log_image, content, result, request_id=self.request_id, route=route, **fields)

    async def _score_content(self, content: bytes) -> tuple[Result, Pixels]:
        start = time.perf_counter()
        result, pixels = await self._service.detector.score_with_pixels_async(content)
        self._service.metrics.record_result(result, time.perf_counter() - start)
        return result, pixels

    async def _stream_body(self) -> AsyncGenerator[bytes, None]:
        service, max_bytes = self._service, self._service.detector.limits.max_bytes
        declared, received = int(self._request.headers.get("content-length", 0)), 0
        chunks = self._request.stream()
        while max(declared, received) <= max_bytes:
            if (chunk := await anext(chunks, None)) is None:
                self.deadline.reschedule(None)
                loop = asyncio.get_running_loop()
                self.disconnect_watcher = loop.call_later(DISCONNECT_WATCH_DELAY_SECONDS, self._start_watcher)
                return
            received += len(chunk)
            if (growth := max(received - EXEMPT_BYTES, 0) - self.reserved_byte_count) > service.free_byte_count:
                raise OverloadedError("too many large uploads are in progress; try again later")
            service.free_byte_count -= growth
            self.reserved_byte_count += growth
            yield chunk
        raise service.build_error(413, "too_large", f"the upload exceeds the limit max_bytes={max_bytes}")

    def _start_watcher(self) -> None:
        self.disconnect_watcher = asyncio.create_task(self._expire_on_disconnect())

    async def _expire_on_disconnect(self) -> None:
        await self._request.receive()  # after the body, the only message is the disconnect
        self.deadline.reschedule(0)


def _unwrap_data_url(body: bytes) -> bytes:
    return decode_data_url(body.decode("latin-1").rstrip()) if body[:5].lower() == b"data:" else body
