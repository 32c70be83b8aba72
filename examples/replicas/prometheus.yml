global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [../monitoring/alerts.yml]
scrape_configs:
  - job_name: vllm
    static_configs:
      - targets:
          - 127.0.0.1:8100
          - 127.0.0.1:8101
          - 127.0.0.1:8102
          - 127.0.0.1:8103
          - 127.0.0.1:8104
          - 127.0.0.1:8105
          - 127.0.0.1:8106
          - 127.0.0.1:8107
  - job_name: router
    static_configs:
      - targets: ["127.0.0.1:8099"]
