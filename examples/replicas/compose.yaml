# Eight replicas and Prometheus on one host. Every port is on 127.0.0.1, and clients use 8000.
# Build the image first, as examples/Dockerfile says, and edit replicas.env. This file has not run on a card.

services:
  vllm:
    image: vllm-310p-cache
    env_file: replicas.env
    command:
      - bash
      - -c
      - exec vllm-ascend-cache serve "$$MODEL" --replicas "$$REPLICAS" --recipe "$$RECIPE" --kv-offloading-size "$$HOST_GIB"
    network_mode: host
    restart: unless-stopped
    init: true
    shm_size: 8g
    mem_limit: 256g
    memswap_limit: 256g
    # A replica takes up to 60 s to write its queued blocks.
    stop_grace_period: 90s
    devices:
      - /dev/davinci0
      - /dev/davinci1
      - /dev/davinci2
      - /dev/davinci3
      - /dev/davinci4
      - /dev/davinci5
      - /dev/davinci6
      - /dev/davinci7
      - /dev/davinci_manager
      - /dev/devmm_svm
      - /dev/hisi_hdc
    volumes:
      - /var/cache/vllm-kv:/var/cache/vllm-kv
      - /var/cache/vllm-models:/root/.cache
      - /etc/ascend_install.info:/etc/ascend_install.info:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/dcmi:/usr/local/dcmi:ro
    healthcheck:
      test: [CMD, curl, --silent, --fail, --noproxy, "*", "http://127.0.0.1:8000/health"]
      interval: 10s
      timeout: 5s
      start_period: 20m

  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/examples/replicas/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ..:/examples:ro
      - prometheus:/prometheus

volumes:
  prometheus:
