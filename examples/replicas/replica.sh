#!/usr/bin/env bash
# usage: replica.sh NUMBER [FLAG...]
# One replica behind vllm-router, with the settings of replicas.env. The caller decides which chips it sees.
set -euo pipefail
number=${1:?usage: $0 NUMBER [FLAG...]}
endpoint=tcp://127.0.0.1:$((${FIRST_EVENT_PORT:-5600} + number))

export VLLM_ASCEND_CACHE_EVENT_FORMAT=router VLLM_ASCEND_CACHE_EVENT_BIND=1
flags=(--port $((${FIRST_PORT:-8100} + number)) --kv-offloading-size "$HOST_GIB"
    --kv-events-config "{\"enable_kv_cache_events\": true, \"endpoint\": \"$endpoint\"}")

# The router asks a replica for each request's tokens. From 0.30 on, that route needs this flag.
version=${VLLM_VERSION:-$(python3 -c 'import importlib.metadata as m; print(m.version("vllm"))')}
[[ $version == 0.23.* ]] || flags+=(--enable-scale-out)

exec "$(dirname "$0")/../serve.sh" "$RECIPE" "$MODEL" "${flags[@]}" "${@:2}"
