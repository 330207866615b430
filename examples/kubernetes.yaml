# Two replicas, each with 64 GiB of RAM for KV, that share one disk tier.
# The image is vLLM's with this plugin added: see docs/deploying.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kv-cache
spec:
  accessModes: [ReadWriteMany]  # The file system must support flock.
  resources:
    requests:
      storage: 600Gi  # More than max_bytes, which may be passed by up to a tenth.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kv-offload
data:
  config: |
    {"kv_connector": "KVOffloadConnector", "kv_role": "kv_producer",
     "kv_connector_extra_config": {"cpu_bytes_to_use": "64GiB",
       "secondary_tiers": [{"type": "fs", "root_dir": "/mnt/kv", "max_bytes": "500GiB",
                            "group_access": true}]}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false  # Or this Service would set VLLM_PORT, which vLLM reads.
      terminationGracePeriodSeconds: 60  # The engine takes up to 20 s to finish its writes.
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # Or every start would walk a million files.
      initContainers:
        - name: check  # Fails in a second, and with the server's own memory limit.
          image: &image vllm-with-kv-offload:0.35.0
          command: [kv-offload, check, $(KV_CONFIG)]
          env: &env
            - name: KV_CONFIG
              valueFrom:
                configMapKeyRef: {name: kv-offload, key: config}
          resources:
            limits: {memory: 96Gi}
          volumeMounts:
            - {name: kv-cache, mountPath: /mnt/kv}
      containers:
        - name: vllm
          image: *image
          command: [vllm, serve, Qwen/Qwen3-8B, --kv-transfer-config, $(KV_CONFIG)]
          env: *env
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # The pool is claimed at start and never given back, so the request equals the limit.
            # 32 GiB are left for the engine and for loading the weights.
            requests: {cpu: "8", memory: 96Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: "1"}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: kv-cache, mountPath: /mnt/kv}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: kv-cache
          persistentVolumeClaim: {claimName: kv-cache}
        - name: shm  # For vLLM's own queues. The pool is not in it.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
