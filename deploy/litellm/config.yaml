model_list:
  - model_name: "*"
    litellm_params:
      model: openai/*
      api_base: os.environ/MODEL_API_BASE
      api_key: os.environ/MODEL_API_KEY

guardrails:
  - guardrail_name: a4d
    litellm_params:
      guardrail: a4d_guardrail.A4dGuardrail  # the file beside this one
      api_base: os.environ/A4D_URL
      api_key: os.environ/A4D_API_KEY
      mode: pre_call
      default_on: true

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
