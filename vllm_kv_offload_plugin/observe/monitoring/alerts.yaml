groups:
  - name: vllm-kv-offload
    rules:
      - alert: KVOffloadNeverRead
        expr: >-
          sum by (instance, model_name) (increase(vllm:kv_offload_store_bytes_total[1h]))
          > sum by (instance, model_name) (vllm:kv_offload_cpu_capacity_bytes)
          and sum by (instance, model_name) (increase(vllm:kv_offload_hit_tokens_total[1h])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} stores KV, and has loaded none for an hour"
          description: vllm:kv_offload_missed_tokens_total gives the reason.
      - alert: KVOffloadTierDown
        expr: vllm:kv_offload_tiering_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has paused tier {{ $labels.tier }}"
          description: The engine's log has the cause. It computes what the tier would have served.
      - alert: KVOffloadBadRecords
        expr: increase(vllm:kv_offload_tiering_bad_records_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} has returned damaged records"
          description: None was served. Run kv-offload verify, and check the disk or the server.
      - alert: KVOffloadTierCannotKeepUp
        expr: rate(vllm:kv_offload_tiering_stores_dropped_total[15m]) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Tier {{ $labels.tier }} keeps losing stores"
          description: Measure it with kv-offload bench. store_threshold lowers the writes.
      - alert: KVOffloadCopiesFail
        expr: >-
          increase(vllm:kv_offload_load_failures_total[15m])
          + increase(vllm:kv_offload_store_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Copies between RAM and the device fail on {{ $labels.instance }}"
          description: Each became a miss. Check the device and its driver.
      - alert: KVOffloadMemoryStuck
        expr: vllm:kv_offload_cpu_quarantined_bytes + vllm:kv_offload_device_quarantined_blocks > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "A copy that does not end holds memory on {{ $labels.instance }}"
          description: Check the device and the tiers, and restart the engine.
      - alert: KVOffloadRequestsWait
        expr: >-
          histogram_quantile(0.99, sum by (instance, model_name, le)
          (rate(vllm:kv_offload_lookup_async_delay_seconds_bucket[15m]))) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait more than 2 s for their KV on {{ $labels.instance }}"
          description: Check the tiers' speed, or lower lookup_timeout_s.
