#!/usr/bin/env python3
"""Starts vllm-router in front of the replicas of replicas.env. Its arguments are further flags for the router."""

import os
import re
import sys
import time
import urllib.request
from contextlib import suppress

NUMBERS = range(int(os.environ["REPLICAS"]))
URLS = [f"http://127.0.0.1:{int(os.getenv('FIRST_PORT', '8100')) + number}" for number in NUMBERS]
ENDPOINTS = [f"tcp://127.0.0.1:{int(os.getenv('FIRST_EVENT_PORT', '5600')) + number}" for number in NUMBERS]


def block_size() -> str:
    """From the first replica that is up. A hybrid model's depends on its shape, and a wrong one matches nothing."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    print("Waiting for a replica.", flush=True)
    while True:
        for url in URLS:
            with suppress(OSError), opener.open(f"{url}/metrics", timeout=5) as page:
                if found := re.search(rb'^vllm:cache_config_info.*[{,]block_size="(\d+)"', page.read(), re.MULTILINE):
                    return found[1].decode()
        time.sleep(1)


def main() -> None:
    command = ["vllm-router", "--host", "127.0.0.1", "--port", os.getenv("ROUTER_PORT", "8000")]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", os.getenv("ROUTER_METRICS_PORT", "8099")]
    command += ["--policy", "kv_aware", "--kv-event-model", os.environ["MODEL"], "--kv-event-block-size", block_size()]
    for url, endpoint in zip(URLS, ENDPOINTS, strict=True):
        command += ["--kv-event-source", f"{url}={endpoint}"]
    # By default, a replica that has restarted stands idle for two minutes.
    command += ["--health-check-interval-secs", "2", "--cb-timeout-duration-secs", "5"]
    command += ["--worker-startup-check-interval", "1", "--worker-urls", *URLS]
    os.execvp(command[0], [*command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
