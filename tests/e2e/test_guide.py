"""The commands of docs/guide.md, taken from the page and run in order, from a wheel that is outside the checkout."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest

from rigs import harness, hosts, installing, servers, tiny_models
from rigs.architectures.parts import byte_tokenizer
from rigs.waiting import wait_until

MODEL = "Qwen/Qwen3-8B"
LONG_TEXT = "Answer briefly. " * 20
TINY = "--max-model-len 1024 --max-num-batched-tokens 1024 --num-gpu-blocks-override 64"


def blocks_of(step):
    """Each code block's language and text."""
    (section,) = re.findall(rf"^## {step}\. .*?(?=^## |\Z)", (harness.ROOT / "docs/guide.md").read_text(), re.M | re.S)
    return re.findall(r"^```(\w+)\n(.*?)^```", section, re.M | re.S)


class Reader:
    """Types each block into a new terminal, so that no block can lean on another's variables."""

    def __init__(self, directory, stack):
        self._directory, self._stack, self._server = directory / "home", stack, None
        (model := self._directory / MODEL).mkdir(parents=True)
        tiny_models.dense(model)
        (tokenizer := byte_tokenizer()).chat_template = "{% for one in messages %}{{ one['content'] }}{% endfor %}"
        tokenizer.save_pretrained(model)
        self._env = installing.image(directory / "image")[1] | harness.FORK
        wheel, port, store_port = installing.package("wheel", directory), hosts.free_ports(2), servers.free_port()
        self.client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=harness.TIMEOUT, trust_env=False)
        )
        valkey = shutil.which("valkey-server") or "redis-server"
        # Only places and sizes differ from the page.
        self._changes = {
            r'(?<=pip install )("?)\.': rf"\1{wheel}",
            "/data/": f"{directory}/data/",
            "500GiB": "1GiB",
            ":8000": f":{port}",
            "store:6379": f"127.0.0.1:{store_port}",
            "^valkey-server": f"{valkey} --bind 127.0.0.1 --port {store_port}",
            "--replicas 8": "--replicas 2",
            r"--kv-offloading-size \d+": "--kv-offloading-size 0.2",
            " serve .*": rf"\g<0> --port {port} {TINY}",
        }

    def follow(self, step):
        """Returns what the commands printed. A request on the page becomes `body`, and `requests.jsonl`."""
        printed = ""
        for language, text in blocks_of(step):
            if language == "json":
                self.body = json.loads(text.replace("Hello", LONG_TEXT))
                (self._directory / "requests.jsonl").write_text(json.dumps(self.body))
                continue
            exports = ""
            for line in text.splitlines():
                for pattern, replacement in self._changes.items():
                    line = re.sub(pattern, replacement, line)
                if line.startswith("export "):
                    exports += f"{line}\n"
                else:
                    printed += self._type(exports, line)
            if step == 5 and " serve " in text:
                self.follow(4)
        return printed

    def cached_tokens(self, body, path="", **options):
        body = body | dict(max_tokens=1, vllm_xargs=options)
        usage = self.client.post(f"{path}/v1/chat/completions", json=body).raise_for_status().json()["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def _type(self, exports, line):
        command, options = ["bash", "-c", f"{exports}exec env {line}"], dict(env=self._env, cwd=self._directory)
        is_vllm = " serve " in line and "--dry-run" not in line
        if not (is_vllm or "--requirepass" in line):
            return installing.run(*command, **options)
        if is_vllm and self._server:
            _stop(self._server)
        with (log := self._directory / f"{'server' if is_vllm else 'store'}.log").open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, **options)
        self._stack.callback(_stop, process)
        self._server = process if is_vllm else self._server

        def is_ready():
            assert process.poll() is None, log.read_text()[-8000:]
            if shlex.split(line)[0] == "vllm-ascend-cache" or not is_vllm:
                return re.search("^Serving|Ready to accept connections", log.read_text(), re.M)
            with suppress(httpx.TransportError):
                return self.client.get("/health").is_success

        wait_until(is_ready, harness.TIMEOUT)
        return log.read_text()


def _stop(process):
    process.terminate()
    process.wait(harness.TIMEOUT)


@pytest.fixture
def reader(tmp_path):
    with ExitStack() as stack:
        yield Reader(tmp_path, stack)


def passes(printed, cache, num_servers=1):
    hits = re.findall(rf"^OK +{cache} +384 tokens hit", printed, re.M)
    return "Result: passed" in printed and len(hits) == num_servers


def follow_up_to_replicas(reader):
    assert "Successfully installed vllm" in reader.follow(1)
    assert passes(printed := reader.follow(2), "host") and "vllm-ascend-cache on release line" in printed, printed
    assert passes(printed := reader.follow(3), "disk") and MODEL in printed.partition("Result")[2], printed
    assert "Already cached: 0 " in reader.follow(4)
    assert re.search(r"Already cached: 256 .*device 256", reader.follow(4))
    assert re.search(r"1 request.*\d%", reader.follow(5), re.S)
    assert passes(printed := reader.follow(6), "disk", num_servers=2), printed
    assert len(re.findall(r"/replicas/\d +up .*host ok; disk ok", printed)) == 2, printed
    assert "DEVICES=4,5,6,7 " in printed
    # Step 4 has warmed the same disk.
    assert reader.cached_tokens(reader.body) == 256


@pytest.mark.line("0.30")
def test_the_steps_up_to_replicas(reader):
    follow_up_to_replicas(reader)


@pytest.mark.full
def test_all_the_steps_after_which_the_erased_tenant_misses(reader):
    follow_up_to_replicas(reader)
    assert passes(printed := reader.follow(7), "store", num_servers=2), printed

    ((_, text), _) = blocks_of(8)
    erased = json.loads(text.replace("Hello", LONG_TEXT))
    other = erased | {"cache_salt": "another"}

    def hits(body, **options):
        return [reader.cached_tokens(body, f"/replicas/{number}", **options) for number in range(2)]

    for body in (erased, other):
        assert hits(body)[0] == 0
        wait_until(lambda body=body: hits(body, cache_from="store", cache_store=0) == [256, 256])
    reader.follow(8)
    for cache in ("device", "host", "disk", "store"):
        assert hits(erased, cache_from=cache, cache_store=0) == [0, 0]
        assert hits(other, cache_from=cache, cache_store=0) == [256, 256]
