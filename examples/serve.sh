#!/usr/bin/env bash
# A small model with RAM and a disk tier. Without a GPU it runs on examples/cpu-platform.
# Usage: examples/serve.sh [more arguments of vllm serve]
set -euo pipefail

if ! nvidia-smi >/dev/null 2>&1; then
  export TORCH_CPU_PLATFORM=1 VLLM_CPU_OMP_THREADS_BIND=nobind
  set -- --dtype float32 --block-size 32 "$@"
fi
exec vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --enforce-eager \
  --max-model-len 2048 --kv-cache-memory-bytes 100663296 "$@" --kv-transfer-config '{
  "kv_connector": "KVOffloadConnector", "kv_role": "kv_producer",
  "kv_connector_extra_config": {"cpu_bytes_to_use": "1GiB", "allow_explain": true,
    "secondary_tiers": [{"type": "fs", "root_dir": "kv-cache", "max_bytes": "2GiB"}]}}'
