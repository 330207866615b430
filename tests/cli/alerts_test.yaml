# For `promtool test rules`, beside what `kv-offload monitoring` writes.
rule_files: [alerts.yaml]
tests:
  - name: an engine that has had no request raises nothing
    interval: 1m
    input_series:
      - {series: 'vllm:kv_offload_store_bytes_total{instance="a"}', values: 0x120}
      - {series: 'vllm:kv_offload_hit_tokens_total{instance="a"}', values: 0x120}
      - {series: 'vllm:kv_offload_cpu_capacity_bytes{instance="a"}', values: 0x120}
      - {series: 'vllm:kv_offload_tiering_up{instance="a"}', values: 1x120}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 2h, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'vllm:kv_offload_store_bytes_total{instance="a"}', values: 0+100x60}
      - {series: 'vllm:kv_offload_hit_tokens_total{instance="a"}', values: 0x60}
      - {series: 'vllm:kv_offload_cpu_capacity_bytes{instance="a"}', values: 1000x60}
      - {series: 'vllm:kv_offload_tiering_up{instance="a"}', values: 1x30 0x30}
      - {series: 'vllm:kv_offload_tiering_bad_records_total{instance="a"}', values: 0x55 1x5}
      - {series: 'vllm:kv_offload_tiering_stores_dropped_total{instance="a"}', values: 0+30x60}
      - {series: 'vllm:kv_offload_load_failures_total{instance="a"}', values: 0x55 1x5}
      - {series: 'vllm:kv_offload_store_failures_total{instance="a"}', values: 0x60}
      - {series: 'vllm:kv_offload_cpu_quarantined_bytes{instance="a"}', values: 0x60}
      - {series: 'vllm:kv_offload_device_quarantined_blocks{instance="a"}', values: 0x30 4x30}
      - series: vllm:kv_offload_lookup_async_delay_seconds_bucket{instance="a",le="1"}
        values: 0x60
      - series: vllm:kv_offload_lookup_async_delay_seconds_bucket{instance="a",le="5"}
        values: 0+9x60
      - series: vllm:kv_offload_lookup_async_delay_seconds_bucket{instance="a",le="+Inf"}
        values: 0+9x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KVOffloadNeverRead"}', value: 1}
          - {labels: '{alertname="KVOffloadTierDown"}', value: 1}
          - {labels: '{alertname="KVOffloadBadRecords"}', value: 1}
          - {labels: '{alertname="KVOffloadTierCannotKeepUp"}', value: 1}
          - {labels: '{alertname="KVOffloadCopiesFail"}', value: 1}
          - {labels: '{alertname="KVOffloadMemoryStuck"}', value: 1}
          - {labels: '{alertname="KVOffloadRequestsWait"}', value: 1}
