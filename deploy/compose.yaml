# LiteLLM on port 4000 of this machine, with a4d behind it. docs/deployment.md describes the variables.
services:
  a4d:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: a4d
    pull_policy: build
    environment:
      A4D_API_KEY: ${A4D_API_KEY:?set A4D_API_KEY to a long random string}
      A4D_BLOCK_RATE: ${A4D_BLOCK_RATE:-}
      A4D_SANITIZE_ALL: ${A4D_SANITIZE_ALL:-}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 3g
    restart: unless-stopped
    networks: [guard]

  litellm:
    image: ghcr.io/berriai/litellm:${LITELLM_VERSION:-v1.117.1}
    command: [--config, /config/config.yaml, --port, "4000"]
    environment:
      A4D_URL: http://a4d:8224
      A4D_API_KEY: ${A4D_API_KEY}
      LITELLM_MASTER_KEY: ${LITELLM_MASTER_KEY:?set LITELLM_MASTER_KEY to the key that clients will send}
      LITELLM_LOCAL_MODEL_COST_MAP: "True"
      MODEL_API_BASE: ${MODEL_API_BASE:-https://api.openai.com/v1}
      MODEL_API_KEY: ${MODEL_API_KEY:?set MODEL_API_KEY to the model provider's key}
    volumes: ["./litellm:/config:ro"]
    ports: ["127.0.0.1:4000:4000"]
    depends_on:
      a4d:
        condition: service_healthy
    restart: unless-stopped
    networks: [default, guard]

networks:
  guard:
    internal: true  # a4d needs no outside network
