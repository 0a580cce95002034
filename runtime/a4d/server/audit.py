"""The audit log: one line of JSON for each image that was flagged or not scored. It never holds pixels."""

import hashlib
import json
import logging
import sys
from datetime import UTC, datetime

from a4d.result import Result

audit_logger = logging.getLogger("a4d.audit")


def send_audit_log_to_stdout() -> None:
    audit_logger.addHandler(logging.StreamHandler(sys.stdout))
    audit_logger.setLevel(logging.INFO)
    audit_logger.propagate = False


def log_image(content: bytes | None, result: Result, **fields: str | None) -> None:
    """`content` is None for a part whose bytes the request does not hold."""
    record = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "event": "failed" if result.error else "flagged",
        **fields,
        "sha256": None if content is None else hashlib.sha256(content).hexdigest(),
        **result.to_dict(),
    }
    audit_logger.info(json.dumps(record))
