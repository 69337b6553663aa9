# A worker beside Ollama. Neither opens a port. See README.md.
name: tokenferry-worker

# Without an NVIDIA GPU and NVIDIA's container toolkit, delete the two `deploy` lines below.
x-gpus: &gpus
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  ollama:
    image: docker.io/ollama/ollama
    deploy: *gpus
    volumes: ["models:/root/.ollama"]
    restart: unless-stopped

  worker:
    build:
      context: ../..
      dockerfile: docs/containers/Containerfile
    command: [worker]
    # So it stops before Ollama does, and can finish its answers.
    depends_on: [ollama]
    deploy: *gpus  # only to report them
    environment:
      TOKENFERRY_RELAY_URL: ${RELAY_URL:?set RELAY_URL to the URL of the relay}
      TOKENFERRY_KEY: ${WORKER_KEY:?set WORKER_KEY to a worker key}
      TOKENFERRY_NAME: ${WORKER_NAME:-ollama}
      TOKENFERRY_ENGINE: http://ollama:11434
    volumes: ["data:/data"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 90s  # 30 s more than drain_timeout
    restart: unless-stopped

volumes:
  data:
  models:
