# This file has not been built: the project has no container engine and no card. From the repository's root:
#   docker build -f examples/Dockerfile --build-arg BASE=<vllm-ascend's official image>:v0.23.0-310p -t vllm-310p-cache .
ARG BASE
FROM ${BASE}

COPY setup.py pyproject.toml README.md LICENSE /tmp/plugin/
COPY vllm_ascend_cache /tmp/plugin/vllm_ascend_cache
RUN pip install --no-cache-dir "/tmp/plugin[valkey]" vllm-router==0.1.17 && rm -rf /tmp/plugin
