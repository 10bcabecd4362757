# The sidecar, the demo's trainer and its evaluator. See docs/guides/containers.md.
name: ema-sidecar-demo

x-service: &service
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  init: true
  # They meet only at the sockets, over which shared memory travels too.
  network_mode: none
  volumes:
    - sockets:/run/ema-sidecar
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  emad:
    <<: *service
    command: [emad, --group, "1000"]
    volumes:
      - sockets:/run/ema-sidecar
      - state:/var/lib/ema-sidecar
    restart: unless-stopped
    # For the last checkpoint. By default, Compose kills a service after 10 s.
    stop_grace_period: 5m
    healthcheck:
      test: [CMD, emactl, health]
      interval: 5s
      start_period: 5m

  trainer:
    <<: *service
    command: [python, examples/demo/train.py]
    depends_on:
      emad:
        condition: service_healthy

  evaluator:
    <<: *service
    # The state volume may hold the run of an earlier `up`.
    command: [python, examples/demo/evaluate.py, --ignore-finished]
    # Any user gets in who has the daemon's group.
    user: "2000:2000"
    group_add: ["1000"]
    depends_on:
      emad:
        condition: service_healthy

volumes:
  sockets:
  state:
