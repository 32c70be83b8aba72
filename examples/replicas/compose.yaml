# Eight replicas, vllm-router and Prometheus on one host. Every port is on 127.0.0.1, and the router's is 8000.
# Build the image first, as examples/Dockerfile says, and edit replicas.env. This file has not run on a card.

x-replica: &replica
  image: vllm-310p-cache
  env_file: replicas.env
  network_mode: host
  restart: unless-stopped
  init: true
  shm_size: 1g
  mem_limit: 32g
  memswap_limit: 32g
  # A replica takes up to 60 s to write its queued blocks.
  stop_grace_period: 90s
  volumes:
    - ..:/examples:ro
    - /var/cache/vllm-kv:/var/cache/vllm-kv
    - /var/cache/vllm-models:/root/.cache
    - /etc/ascend_install.info:/etc/ascend_install.info:ro
    - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
    - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
    - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
    - /usr/local/dcmi:/usr/local/dcmi:ro
  command: [bash, -c, 'exec /examples/replicas/replica.sh "$$NUMBER"']
  healthcheck:
    test: [CMD-SHELL, 'curl --silent --fail --noproxy "*" http://127.0.0.1:$$((8100 + NUMBER))/health']
    interval: 10s
    timeout: 5s
    start_period: 20m

services:
  replica-0:
    <<: *replica
    environment: {NUMBER: "0"}
    devices: [/dev/davinci0, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
  replica-1:
    <<: *replica
    environment: {NUMBER: "1"}
    devices: [/dev/davinci1, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
  replica-2:
    <<: *replica
    environment: {NUMBER: "2"}
    devices: [/dev/davinci2, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
  replica-3:
    <<: *replica
    environment: {NUMBER: "3"}
    devices: [/dev/davinci3, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
  replica-4:
    <<: *replica
    environment: {NUMBER: "4"}
    devices: [/dev/davinci4, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
  replica-5:
    <<: *replica
    environment: {NUMBER: "5"}
    devices: [/dev/davinci5, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
  replica-6:
    <<: *replica
    environment: {NUMBER: "6"}
    devices: [/dev/davinci6, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
  replica-7:
    <<: *replica
    environment: {NUMBER: "7"}
    devices: [/dev/davinci7, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]

  router:
    build: {context: ., dockerfile: router.Dockerfile}
    env_file: replicas.env
    network_mode: host
    restart: unless-stopped
    init: true
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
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
