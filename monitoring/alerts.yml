# Prometheus alert rules for emad. docs/guides/monitor.md says what to do about each.
groups:
  - name: ema-sidecar
    rules:
      - alert: EmaTrainerStalled
        # The answered step, so that pushes which are rejected do not look like none at all.
        expr: |
          changes(ema_model_answered_step[5m]) == 0
            and ignoring (state) ema_model_state{state="running"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The trainer of {{ $labels.model }} is connected, and has stopped pushing."

      - alert: EmaTrainerCrashed
        expr: ema_model_state{state="crashed"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The trainer of {{ $labels.model }} went without finishing its run."

      - alert: EmaPushesRejected
        expr: increase(ema_pushes_total{outcome="rejected"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The weights of {{ $labels.model }} held NaN or infinity."

      - alert: EmaTrainerWaits
        # Longer than the window, so that one long wait does not fire it.
        expr: rate(ema_trainer_stall_seconds_total[5m]) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The trainer of {{ $labels.model }} spends {{ $value | humanizePercentage }} of its time
            waiting for the daemon.

      - alert: EmaCheckpointOld
        expr: ema_checkpoint_lag_steps > 0 and changes(ema_checkpoints_total[5m]) == 0
        for: 25m
        labels:
          severity: critical
        annotations:
          summary: >-
            The average of {{ $labels.model }} is {{ $value }} steps ahead of an old checkpoint.

      - alert: EmaMemoryNearLimit
        expr: ema_memory_used_bytes / ema_memory_limit_bytes > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The daemon uses {{ $value | humanizePercentage }} of its budget, past which it refuses
            snapshots.

      - alert: EmaDaemonDown
        # Only one that had a trainer. Another may have ended with its job.
        expr: |
          up == 0
            and on (job, instance) last_over_time(ema_model_state{state="running"}[1h]) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The daemon at {{ $labels.instance }} had a trainer, and does not answer."
