"""Decides whether a chat request may reach a vision-language model. It needs the `serve` extra."""

from a4d.guard.decision import Decision, ImageDecision, guard_request
from a4d.guard.parsing import RequestError
from a4d.guard.policy import Policy

__all__ = ["Decision", "ImageDecision", "Policy", "RequestError", "guard_request"]
