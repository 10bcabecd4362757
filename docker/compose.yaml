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
