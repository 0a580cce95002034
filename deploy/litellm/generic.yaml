# LiteLLM's own generic guardrail, which needs no Python file. docs/guard.md lists the requests that it does not check.
guardrails:
  - guardrail_name: a4d-generic
    litellm_params:
      guardrail: generic_guardrail_api
      api_base: os.environ/A4D_URL
      api_key: os.environ/A4D_API_KEY
      mode: pre_call
      default_on: true
      forward_messages_as_sent: true
      unreachable_fallback: fail_closed
