"""A LiteLLM guardrail that posts each request's whole conversation to a4d's `/v1/guard`. It runs in LiteLLM's process.

LiteLLM does not call its own generic guardrail for a request that has an image and no text. This one has no such gap.
"""

from typing import Any

import httpx
from fastapi import HTTPException
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.types.guardrails import GuardrailEventHooks

CONVERSATION_KEYS = ("messages", "input", "prompt")
CONTEXT_KEYS = ("system", "instructions", "tools")
TIMEOUT_SECONDS = 120


class A4dGuardrail(CustomGuardrail):
    def __init__(self, api_base: str, api_key: str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        headers = {"X-API-Key": (api_key or "").strip()}
        self._client = httpx.AsyncClient(base_url=api_base, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False)

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        has_conversation = any(data.get(key) is not None for key in CONVERSATION_KEYS)
        if not (has_conversation and self.should_run_guardrail(data, GuardrailEventHooks.pre_call)):
            return data
        request = {key: data[key] for key in (*CONVERSATION_KEYS, *CONTEXT_KEYS) if key in data}
        decision = await self._request_decision(request, str(data.get("litellm_call_id", "")))
        if decision["action"] == "block":
            image = next(image for image in decision["images"] if image["action"] == "block")
            reason = image.get("error", "the image appears to carry an adversarial perturbation")
            raise HTTPException(400, f"a4d blocked the request: {image['path']}: {reason}")
        data.update(decision.get("request", {}))
        return data

    async def _request_decision(self, request: dict[str, Any], request_id: str) -> dict[str, Any]:
        try:
            response = await self._client.post("/v1/guard", json=request, headers={"X-Request-ID": request_id})
        except httpx.TransportError:
            raise HTTPException(503, "a4d cannot be reached, so the request was not sent to the model") from None
        if response.status_code in (413, 422):
            raise HTTPException(400, f"a4d blocked the request: {response.json()['detail']}")
        if response.status_code != 200:
            raise HTTPException(503, f"a4d answered {response.status_code}, so the request was not sent to the model")
        return response.json()
