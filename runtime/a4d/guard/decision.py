"""Applies a policy to the verdicts on a request's media."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from a4d.detector import Detector
from a4d.errors import ImageError
from a4d.guard.media import Media, find_media, format_path
from a4d.guard.parsing import parse_json
from a4d.guard.policy import Action, Policy
from a4d.guard.rewriting import replace_media, sanitize_file
from a4d.image.limits import Admission
from a4d.result import Result


@dataclass(frozen=True)
class ImageDecision:
    """The outcome for one image, document or unknown part.

    Attributes:
        path: Its position in the request, such as `messages[0].content[1].image_url.url`.
        action: `pass`, `sanitize` or `block`, or `unscored` if `Policy.allow_unscored` let it through.
        result: Its verdict, or the reason why it has none.
    """

    path: str
    action: str
    result: Result


@dataclass(frozen=True)
class Decision:
    """The outcome for one request.

    Attributes:
        action: `block` if any image blocks, otherwise `sanitize` if any was sanitized, and otherwise `pass`.
        images: An `ImageDecision` for each image, document and unknown part, in the request's order.
        request: For `sanitize`, the request to send in place of the original. Otherwise None.
    """

    action: Action
    images: list[ImageDecision]
    request: dict[str, Any] | None = None


def guard_request(
    detector: Detector, request: Mapping[str, Any] | bytes | str, policy: Policy | None = None
) -> Decision:
    """Score every image and PDF in a chat request, as `POST /v1/guard` does. It fetches no URL.

    Args:
        detector: An open detector, usually with `limits=a4d.server.UPLOAD_LIMITS`.
        request: The body of an OpenAI chat completions or responses request, or of an Anthropic messages request,
            parsed or as JSON. It is not modified.
        policy: What to do with flagged and unscored images. The default is `Policy()`, which blocks both.

    Returns:
        The action for the request, and for each image.

    Raises:
        RequestError: `request` is not a chat request, or exceeds a limit.
        A4dError: The detector's calibration does not support `policy.block_rate`.
    """
    policy = policy or Policy()
    policy.check_block_rate(detector.metadata)
    encoded = request.encode(errors="surrogatepass") if isinstance(request, str) else request
    parsed = parse_json(encoded) if isinstance(encoded, bytes) else encoded
    media = find_media(parsed, policy.max_images)
    decision = decide_request(media, detector.score_many(list_contents(media)), policy)
    if decision.action == "sanitize":
        return sanitize_request(parsed, media, decision, Admission(detector.limits))
    return decision


def list_contents(media: Sequence[Media]) -> list[bytes]:
    return [item.content for item in media if item.content is not None]


def decide_request(media: Sequence[Media], results: Iterable[Result], policy: Policy) -> Decision:
    """`results` are those of `list_contents(media)`. A `sanitize` decision is completed by `sanitize_request`."""
    images, remaining_results = [], iter(results)
    for item in media:
        result = Result(error=item.error or item.unscored_reason) if item.content is None else next(remaining_results)
        action = "unscored" if item.unscored_reason and policy.allow_unscored else policy.select_action(result)
        images.append(ImageDecision(format_path(item.path), action, result))
    actions = {image.action for image in images}
    return Decision("block" if "block" in actions else "sanitize" if "sanitize" in actions else "pass", images)


def sanitize_request(
    request: Mapping[str, Any], media: Sequence[Media], decision: Decision, admission: Admission
) -> Decision:
    """Add the rewritten request to a `sanitize` decision. An image that cannot be sanitized blocks."""
    images, replacements = list(decision.images), []
    for index, (item, image) in enumerate(zip(media, images)):
        if image.action == "sanitize" and item.content is not None:
            try:
                replacements.append((item, *sanitize_file(item.content, admission)))
            except ImageError as error:
                images[index] = ImageDecision(image.path, "block", Result(error=f"cannot sanitize it: {error}"))
                return Decision("block", images)
    return Decision("sanitize", images, replace_media(request, replacements))
