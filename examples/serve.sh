#!/usr/bin/env bash
# Usage: examples/serve.sh MODEL [more arguments of vllm serve]
exec vllm serve "$@" --kv-transfer-config '{
  "kv_connector": "KVOffloadConnector",
  "kv_role": "kv_both",
  "kv_connector_extra_config": {"cpu_bytes_to_use": "8GiB"}
}'
