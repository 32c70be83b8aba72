"""Starts a store, a prefill instance, a decode instance and a router on this machine, and sends one request through.

    python examples/prefill_decode/run.py [MODEL]

Needs two chips, valkey-server or redis-server, and the valkey client.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The lighthouse keeper climbed the stairs every night, lit the lamp and wrote down the ships he saw. " * 26


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def instance(role: str, port: int) -> list[str]:
    transfer = json.dumps({"kv_connector": "AscendCacheConnector", "kv_role": role})
    small = "--enforce-eager --max-model-len 1024 --max-num-seqs 4 --num-gpu-blocks-override 32"
    flags = f"--host 127.0.0.1 --port {port} --dtype float16 {small}"
    return ["vllm", "serve", MODEL, *flags.split(), "--kv-transfer-config", transfer]


def start(stack: ExitStack, command: list[str], port: int, **env: str) -> None:
    """Returns once it answers on `port`. It is stopped when `stack` closes."""
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    process = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True)
    stack.callback(stop, process)
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    log.seek(0)
    sys.exit(f"{' '.join(command)} ended:\n{log.read()}")


def stop(process: subprocess.Popen) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(30)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    server = shutil.which("valkey-server") or shutil.which("redis-server") or sys.exit("Install valkey-server first.")
    store, prefill, decode, router = (free_port() for _ in range(4))
    with ExitStack() as stack:
        limits = ["--save", "", "--maxmemory", "2gb", "--maxmemory-policy", "volatile-lru"]
        start(stack, [server, "--bind", "127.0.0.1", "--port", str(store), *limits], store)
        shared = {"VLLM_ASCEND_CACHE_STORE_URL": f"valkey://127.0.0.1:{store}"}
        for chip, (role, port) in enumerate([("kv_producer", prefill), ("kv_consumer", decode)]):
            print(f"Starting the {role} on chip {chip}.", flush=True)
            start(stack, instance(role, port), port, ASCEND_RT_VISIBLE_DEVICES=str(chip), **shared)
        urls = [f"http://127.0.0.1:{port}" for port in (prefill, decode)]
        start(stack, [sys.executable, str(Path(__file__).with_name("router.py")), str(router), *urls], router)

        body = {"model": MODEL, "prompt": PROMPT + "One night", "max_tokens": 12, "seed": 1}
        reply = httpx.post(f"http://127.0.0.1:{router}/v1/completions", json=body, timeout=600, trust_env=False)
        answer = reply.raise_for_status().json()
        metrics = httpx.get(f"{urls[1]}/metrics", trust_env=False).text
    (restored,) = re.findall(r'^vllm:kv_tier_hits_total.*tier="store".* (\d+)\.0$', metrics, re.MULTILINE)
    print(f"One night{answer['choices'][0]['text']}")
    print(f"The decode instance restored {restored} of the prompt's {answer['usage']['prompt_tokens']} tokens.")


if __name__ == "__main__":
    main()
