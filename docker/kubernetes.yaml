# The demo's trainer as a Job, with emad as a native sidecar. See docs/guides/containers.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ema-sidecar-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ema-sidecar-demo
spec:
  backoffLimit: 2
  # Two pods must not share the state folder.
  podReplacementPolicy: Failed
  template:
    spec:
      restartPolicy: Never
      # The trainer is stopped first, and the daemon's last checkpoint gets what is left of this.
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      # A Service named ema-sidecar would otherwise add EMA_SIDECAR_… variables, which are options.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: emad
          image: ema-sidecar:cpu
          # This makes it a sidecar: it starts first, is restarted, and does not hold up the Job.
          restartPolicy: Always
          command: [emad]
          # A gRPC probe would dial the pod's address, and the daemon is on a Unix socket.
          startupProbe:
            exec:
              command: [emactl, health]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/ema-sidecar}
            - {name: state, mountPath: /var/lib/ema-sidecar}
      containers:
        - name: trainer
          image: ema-sidecar:cpu
          command: [python, examples/demo/train.py]
          env:
            - {name: EMA_SIDECAR_ADDRESS, value: "unix:/run/ema-sidecar/emad.sock"}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/ema-sidecar}
      volumes:
        - name: sockets
          emptyDir: {}
        - name: state
          persistentVolumeClaim:
            claimName: ema-sidecar-state
