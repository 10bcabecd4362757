name: ema-sidecar-demo

x-service: &service
  build:
    context: ..
    dockerfile: docker/Dockerfile
  volumes:
    - sockets:/run/ema-sidecar

services:
  emad:
    <<: *service
    volumes:
      - sockets:/run/ema-sidecar
      - state:/var/lib/ema-sidecar
    # For the last checkpoint. By default, Compose kills a service after 10 s.
    stop_grace_period: 5m
    healthcheck:
      test: [CMD, emactl, health]
      interval: 2s
      start_period: 30s
  trainer:
    <<: *service
    command: [python, examples/demo/train.py]
    depends_on:
      emad:
        condition: service_healthy
  evaluator:
    <<: *service
    command: [python, examples/demo/evaluate.py]

volumes:
  sockets:
  state:
