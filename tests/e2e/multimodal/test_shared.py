"""The processor cache between processes. Only the last test needs an engine."""

import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from vllm.renderers import ChatParams, renderer_from_config

from rigs import harness
from rigs.commands import clear
from rigs.media import TEMPLATE, VIDEO, as_users_send_them, chat, finish_writes, image, prompt, video
from rigs.tiers import disk, entries
from rigs.waiting import wait_until


@pytest.fixture
def renderer(configure, vision_model, tmp_path):
    """Each is what one API server has."""

    def start(shared=True, **options):
        env = {"PROCESSOR_DIR": str(tmp_path / "shared") if shared else ""}
        made = renderer_from_config(configure(env, vision_model, **options)[0])
        made.clear_mm_cache()
        return made

    return start


def plain(data):
    return (data.dtype, data.tolist()) if isinstance(data, torch.Tensor) else data


def render(renderer, question):
    """Its tokens, where its items go in them, and each item's fields."""
    (made,) = renderer.render_cmpl([dict(question)])
    finish_writes()
    items = [item for group in made["mm_kwargs"].values() for item in group]
    places = [
        (one.offset, one.length, one.get_num_embeds()) for group in made["mm_placeholders"].values() for one in group
    ]
    fields = [{name: (type(one.field), plain(one.data)) for name, one in item.items()} for item in items]
    return made["prompt_token_ids"], places, fields


def hits(renderer):
    return renderer.mm_processor_cache.make_stats().hits


def test_what_one_server_processed_another_gets_unchanged(renderer):
    questions = [
        prompt("Two", image(0), image(1, 64, 96, 3)),
        {"prompt": VIDEO, "multi_modal_data": {"video": [video(0)]}},
    ]
    uncached = renderer(shared=False, mm_processor_cache_gb=0)
    expected = [render(uncached, question) for question in questions]
    first = renderer()
    assert [render(first, question) for question in questions] == expected
    second = renderer()
    second.warmup(ChatParams(chat_template=TEMPLATE))
    assert [render(second, question) for question in questions] == expected and (hits(first), hits(second)) == (0, 3)

    other_options = renderer(mm_processor_kwargs={"size": {"shortest_edge": 1024, "longest_edge": 4096}})
    assert render(other_options, questions[0]) != expected[0] and hits(other_options) == 0
    first.clear_mm_cache()
    assert render(second, questions[0]) == expected[0] and hits(second) == 3


def test_damage_and_a_lost_directory_are_misses(renderer, tmp_path):
    one, question = renderer(), prompt("A", image(0))
    expected = render(one, question)
    (file,) = tmp_path.glob("shared/*/blocks/*/*")
    file.write_bytes(file.read_bytes()[:-100] + b"x" * 100)
    assert render(one, question) == expected and hits(one) == 0
    (tmp_path / "shared").rename(tmp_path / "gone")
    assert [render(one, question), render(one, question)] == [expected] * 2 and hits(one) == 1


@pytest.mark.parametrize("shared", [False, True])
def test_a_request_larger_than_the_cache_is_served_and_its_tensors_are_freed(renderer, shared):
    one = renderer(shared, mm_processor_cache_gb=60_000 / 2**30)
    small, large = prompt("A", image(0, 64, 64, 3)), prompt("B", image(1), image(0, 64, 64, 3), image(2))
    render(one, small)
    gc.disable()
    try:
        (made,) = one.render_cmpl([large])
        tensor = weakref.ref(made["mm_kwargs"]["image"][0]["pixel_values"].data)
        assert isinstance(tensor(), torch.Tensor)
        del made
        assert tensor() is None
    finally:
        gc.enable()
    render(one, small)
    assert hits(one) == 2


def test_a_requests_own_decoding_options_are_part_of_the_key(renderer):
    one, messages = renderer(), chat("Look", as_users_send_them()["rgba"])
    for colour in ([255, 255, 255], [0, 0, 0], [0, 0, 0]):
        options = {"image": {"rgba_background_color": colour}}
        one.render_chat([messages], ChatParams(chat_template=TEMPLATE, media_io_kwargs=options))
    assert hits(one) == 1


def test_the_official_recipes_flags_are_named_as_leaving_both_caches_idle(configure, vision_model):
    _, (line,) = configure(model=vision_model, mm_processor_cache_gb=0, enable_prefix_caching=False)
    assert "encoder cache (needs --enable-prefix-caching" in line and "processor cache (needs --mm-processor" in line
    with mock.patch("vllm_ascend.utils.is_rc_device", return_value=True):
        assert "encoder cache (needs VLLM_ASCEND_CACHE_ENCODER_SIZE" in configure(model=vision_model)[1][0]


@pytest.mark.full
def test_two_api_servers_process_each_image_once_between_them_and_follow_an_erasure(vision_model, tmp_path):
    urls, served_by = list(as_users_send_them().values()), set()
    options = dict(api_server_count=2, chat_template=TEMPLATE, max_model_len=256, max_num_batched_tokens=256)
    with harness.server(vision_model, tmp_path, disk(tmp_path / "disk"), kv_offloading_size=0.05, **options) as server:

        def post(text, url, **fields):
            # A connection of its own, which either server may take.
            body = dict(model=server.model, messages=chat(text, url), max_tokens=3, temperature=0) | fields
            with httpx.Client(base_url=server.client.base_url, timeout=300, trust_env=False) as client:
                reply = client.post("/v1/chat/completions", json=body)
                end = reply.extensions["network_stream"].get_extra_info("client_addr")
                for child in psutil.Process(server.pid).children():
                    served_by.update(child.pid for one in child.net_connections() if one.raddr == end)
            return reply

        def sample(name, **labels):
            samples = (one for family in text_string_to_metric_families(server.metrics()) for one in family.samples)
            return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())

        wait_until(lambda: server.log().count("Application startup complete") == 2, seconds=300)
        assert post(" one" * 246, urls[0]).status_code == 400
        first = [post("Look", url).json()["choices"][0]["message"] for url in urls]
        with ThreadPoolExecutor(6) as pool:
            again = list(pool.map(lambda url: post("Look", url).json()["choices"][0]["message"], urls * 8))
        assert again == first * 8
        queries, found = (sample(f"vllm:mm_host_cache_{name}_total", cache="processor") for name in ("queries", "hits"))
        assert queries == 1 + 9 * 6 and 5 <= queries - found <= 6
        assert len(served_by) == 2
        (directory,) = map(Path, set(re.findall(r"shared in ([^\s)]+)", server.log())))
        assert len(list(directory.glob("*/blocks/*/*"))) == queries - found and not directory.stat().st_mode & 0o077

        def by_id(url):
            part = {"type": "image_url", "image_url": url and {"url": url}, "uuid": "passport"}
            return dict(messages=[{"role": "user", "content": [part]}], cache_salt="alice", max_tokens=1)

        unsalted = entries(directory)
        assert post("", "", **by_id(urls[0])).is_success
        wait_until(lambda: len(entries(directory) - unsalted) == 2)
        served_by.clear()
        wait_until(lambda: post("", "", **by_id(None)).raise_for_status() and len(served_by) == 2)
        clear(tmp_path / "disk", "--salt", "alice")
        wait_until(lambda: entries(directory) == unsalted)
        refusal = server.post("/v1/chat/completions", **by_id(None))
        assert refusal.status_code == 400
        assert "Cache miss" in refusal.text
    wait_until(lambda: not directory.exists())
