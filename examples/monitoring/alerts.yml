groups:
  - name: vllm-ascend-cache
    rules:
      - alert: ReplicaDown
        expr: up{job="vllm"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The replica at {{ $labels.instance }} does not answer. The log of `vllm-ascend-cache serve` says why."
      - alert: KVTierDown
        expr: vllm:kv_tier_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} is out of reach, so its prompts are computed again."
      - alert: KVTierDamage
        expr: increase(vllm:kv_tier_damaged_blocks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier held damaged blocks. Run `vllm-ascend-cache store verify`, and check the hardware."
      - alert: KVTierFailing
        expr: rate(vllm:kv_tier_errors_total[5m]) + rate(vllm:kv_tier_timeouts_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} keeps failing or timing out. The engine's log says why."
      - alert: KVTierDroppingBlocks
        expr: rate(vllm:kv_tier_dropped_blocks_total[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The {{ $labels.tier }} tier cannot keep up. Raise --kv-offloading-size or the disk's write rate."
      - alert: FrequentPreemption
        expr: rate(vllm:num_preemptions_total[10m]) > 0.05
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests. Raise VLLM_ASCEND_CACHE_DECODE_RESERVE."
      - alert: InvalidLogits
        expr: increase(vllm:sampler_invalid_rows_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} gave logits with no token to draw, so some answers are garbage. Suspect fp16 overflow."
