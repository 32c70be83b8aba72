"""Media belong to their salt in the front end, and are erased with it. None of this needs an engine."""

import shutil
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from vllm import SamplingParams

from rigs.commands import run_in_process
from rigs.front_ends import FrontEnd
from rigs.harness import LINE, full_except_on
from rigs.media import IMAGE, VIDEO, finish_writes, image, prompt, video
from rigs.servers import Valkey
from rigs.tiers import disk
from rigs.waiting import wait_until
from vllm_ascend_cache import request_options, settings
from vllm_ascend_cache.adapters.multimodal import front_end
from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.storage import known_erasures
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.tags import NO_SALT, tenant_of
from vllm_ascend_cache.upstream_fixes.requests import media

PRIVATE = SamplingParams(extra_args={"cache_store": 0})
PLACES = [
    pytest.param(place, marks=full_except_on(line))
    for place, line in {"disk": "0.23", "store": "0.30", "processor": "0.35"}.items()
]


class Server(FrontEnd):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.renderer.clear_mm_cache()
        self.ours = front_end.of(self.renderer)

    def hits(self):
        return self.ours.cache.make_stats().hits

    def finds(self, salt, seed=0, name=None):
        """Whether its processor cache had that image. With a seed of None, only the id is sent."""
        before = self.hits()
        try:
            self.send(question(salt, seed, name))
        except ValueError as error:
            assert seed is None and "Cache miss" in str(error)
        finish_writes()
        return self.hits() > before

    def owner(self, salt):
        return self.ours.erasures.access_for(salt).owner

    def tenants_in_memory(self):
        return {owner.tag.tenant for owner, _ in (*self.ours.cache._own._items, *self.ours.ids._own)}

    def stop(self):
        self.ours.erasures.close()


def question(salt, seed=0, name=None):
    fields = {"cache_salt": salt} | ({"multi_modal_uuids": {"image": [name]}} if name else {})
    return prompt("Look", None if seed is None else image(seed, 64, 64, 3), **fields)


class Host:
    """Starts API servers on some of the places in which an operator can erase."""

    def __init__(self, model, directory, monkeypatch, stack):
        self._model, self._directory, self._monkeypatch, self._stack = model, directory, monkeypatch, stack
        self.places = {"disk": directory / "disk", "processor": directory / "processor"}

    def start(self, *places, **options):
        env = disk(self.places["disk"]) if "disk" in places else {}
        if "processor" in places:
            env[settings.variable("processor_dir")] = str(self.places["processor"])
        if "store" in places:
            if "store" not in self.places:
                self.store = self._stack.enter_context(Valkey(self._directory / "store"))
            env[settings.variable("store_url")] = self.places["store"] = self.store.url
        for name, value in env.items():
            self._monkeypatch.setenv(name, value)
        settings.current.cache_clear()
        server = Server(self._model, **options)
        self._stack.callback(server.stop)
        return server

    def erase(self, place, *flags, seen_by=(), salt="alice"):
        before = [server.owner(salt) for server in seen_by]
        assert run_in_process("store", "clear", self.places[place], *flags) == 0
        wait_until(lambda: all(server.owner(salt) != old for server, old in zip(seen_by, before, strict=True)))

    def tenants_in_directory(self):
        entries = (entry for entries in DiskStore(self.places["processor"]).scan() for entry in entries)
        return {entry.header and entry.header.tag and entry.header.tag.tenant for entry in entries}


@pytest.fixture
def host(vision_model, tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield Host(vision_model, tmp_path, monkeypatch, stack)
    settings.current.cache_clear()


def fill(server):
    for salt in "alice", "bob", None:
        assert not server.finds(salt)
        assert not server.finds(salt, 1, "photo")


def what_it_finds(server, salt):
    """By id alone, and by contents."""
    return server.finds(salt, None, "photo"), server.finds(salt)


@pytest.mark.parametrize("places", [(), ("processor",)], ids=["in memory", "shared"])
def test_each_salt_hits_only_its_own_entries(host, places):
    server = host.start(*places)
    fill(server)
    other = host.start(*places) if places else server
    assert [what_it_finds(other, salt) for salt in ("alice", "bob", None)] == [(True, True)] * 3
    assert what_it_finds(other, "carol") == (False, False)
    identifiers = [server.send(question(salt)).keys[0] for salt in ("alice", "bob", None)]
    assert len(set(identifiers)) == 3
    assert len({OutputName.parse(identifier).key for identifier in identifiers}) == 1


def test_every_kind_of_item_has_its_salt_in_its_identifier_and_not_in_its_key(host):
    server = host.start(enable_mm_embeds=True)
    embeddings = {"image_embeds": torch.ones(8, 256, dtype=torch.float16), "image_grid_thw": torch.tensor([[1, 4, 8]])}
    kinds = [
        ({"prompt": VIDEO, "multi_modal_data": {"video": [video(0)]}}, {}),
        ({"prompt": IMAGE, "multi_modal_data": {"image": embeddings}}, {}),
        (question(None), {media._FROM_CLIENT: True}),
    ]
    for kind, marks in kinds:
        names = []
        for salt in "alice", "bob", None:
            (rendered,) = server.renderer.render_cmpl([kind | {"cache_salt": salt}])
            request = server._processor.process_inputs("1", rendered | marks, SamplingParams(), ("generate",))
            names.append(OutputName.parse(request.mm_features[0].identifier))
        assert [name.owner.tag.tenant for name in names] == [tenant_of("alice"), tenant_of("bob"), NO_SALT]
        assert len({name.key for name in names}) == 1
        assert names[0].key.startswith("features-") == bool(marks)


def test_a_prompt_that_is_not_rendered_first_has_its_salt_too(host):
    server = host.start()
    tokens = server.renderer.tokenizer.encode(question(None)["prompt"])
    for seed, form in enumerate([{}, {"prompt_token_ids": tokens}]):
        for salt, is_hit in ("alice", False), ("bob", False), (None, False), ("alice", True):
            before = server.hits()
            raw = question(salt, seed) | form
            request = server._processor.process_inputs("1", raw, SamplingParams(), ("generate",))
            assert server.hits() == before + is_hit
            assert OutputName.parse(request.mm_features[0].identifier).owner.tag.tenant == tenant_of(salt)


@pytest.mark.parametrize("kind", ["lru", "shm"])
def test_a_route_that_does_not_reach_the_engine_has_our_cache(host, kind):
    server = host.start(mm_processor_cache_type=kind)
    for salt, is_hit in ("alice", False), ("bob", False), (None, False), ("alice", True), (None, True):
        before = server.hits()
        server.renderer.render_cmpl([question(salt)], skip_mm_cache=True)
        assert server.hits() == before + is_hit
    server.renderer.clear_mm_cache()
    assert server.tenants_in_memory() == set()
    server.renderer.shutdown()


def test_vllms_shm_cache_gets_only_what_is_neither_salted_nor_private_nor_erased(host):
    def goes_through_shm(salt):
        (rendered,) = server.renderer.render_cmpl([question(salt)])
        return "address" in rendered["mm_kwargs"]["image"][0]

    server = host.start("disk", mm_processor_cache_type="shm")
    assert goes_through_shm(None)
    assert not goes_through_shm("alice")
    assert (server.finds("alice"), server.finds("bob")) == (True, False)
    with request_options.applying(request_options.Given(options=PRIVATE.extra_args)):
        assert not goes_through_shm(None)
    assert NO_SALT not in server.tenants_in_memory()
    host.erase("disk", seen_by=[server])
    assert not goes_through_shm(None)
    assert (server.finds("alice"), server.finds(None)) == (False, True)
    server.renderer.shutdown()


@pytest.mark.parametrize("place", PLACES)
def test_an_erasure_in_any_tier_holds_on_every_server_and_removes_the_bytes(host, place):
    servers = [host.start("disk", "store", "processor") for _ in range(2)]
    fill(servers[0])
    before = servers[0].send(question("alice")).keys
    host.erase(place, "--salt", "alice", seen_by=servers)
    wait_until(lambda: host.tenants_in_directory() == {tenant_of("bob"), NO_SALT})
    assert what_it_finds(servers[1], "alice") == (False, False)
    assert [what_it_finds(servers[1], salt) for salt in ("bob", None)] == [(True, True)] * 2
    assert what_it_finds(servers[0], "alice") == (False, True)
    assert servers[0].send(question("alice")).keys != before


def test_an_erasure_drops_entries_from_the_memory_of_an_idle_server(host):
    server = host.start("disk")
    fill(server)
    host.erase("disk", "--salt", "alice", seen_by=[server])
    wait_until(lambda: server.tenants_in_memory() == {tenant_of("bob"), NO_SALT})
    assert [what_it_finds(server, salt) for salt in ("alice", "bob")] == [(False, False), (True, True)]


def test_a_request_that_an_erasure_overtakes_leaves_nothing(host):
    def overtaken(*args):
        host.erase("disk", "--salt", "alice", seen_by=[server])
        keep(*args)

    server = host.start("disk")
    keep = server.ours.cache._keep
    with mock.patch.object(server.ours.cache, "_keep", overtaken):
        name = OutputName.parse(server.send(question("alice", 1, "photo")).keys[0])
    assert server.tenants_in_memory() == set()
    assert name.nonce and not name.hits


@pytest.mark.parametrize("flags", [("--salt", "alice"), ()], ids=["a salt", "everything"])
@full_except_on("0.30")
def test_an_erasure_holds_that_was_made_while_no_server_ran(host, flags):
    server = host.start("disk", "processor")
    fill(server)
    server.stop()
    host.erase("disk", *flags)
    server = host.start("disk", "processor")
    wait_until(lambda: tenant_of("alice") not in host.tenants_in_directory())
    assert what_it_finds(server, "alice") == (False, False)
    assert what_it_finds(server, None) == (bool(flags),) * 2


@pytest.mark.parametrize("place", PLACES)
def test_an_erasure_of_the_model_takes_every_tenants_media(host, vision_model, place):
    server = host.start(place, "processor") if place != "disk" else host.start(place)
    fill(server)
    before = server.send(question(None)).keys
    host.erase(place, "--model", vision_model, seen_by=[server])
    wait_until(lambda: not server.tenants_in_memory() and (place == "disk" or not host.tenants_in_directory()))
    assert [what_it_finds(server, salt) for salt in ("alice", None)] == [(False, False)] * 2
    assert server.finds(None)
    assert server.send(question(None)).keys != before


@full_except_on("0.23")
def test_salted_media_miss_while_an_erasure_could_go_unseen_and_hit_again_afterwards(host):
    server = host.start("store")
    fill(server)
    before = server.send(question("alice")).keys
    with host.store.frozen(), mock.patch.object(known_erasures, "TRUSTED_SECONDS", 0):
        assert [what_it_finds(server, salt) for salt in ("alice", None)] == [(False, False), (True, True)]
        first, second = (OutputName.parse(server.send(question("alice")).keys[0]) for _ in range(2))
    assert first != second
    assert not first.hits
    wait_until(lambda: server.ours.erasures.access_for("alice").hits)
    assert what_it_finds(server, "alice") == (True, True)
    assert server.send(question("alice")).keys == before


@full_except_on("0.35")
def test_entries_of_456a1eb_hit_where_they_are_not_another_tenants_and_until_they_are_erased(host):
    """That release stored each item under its key alone, and with no tag."""
    write, old = DiskStore.write, host.start("processor")
    with (
        mock.patch("vllm_ascend_cache.multimodal.owners.Access.shared_key", lambda _, key, is_from_an_id: key),
        mock.patch.object(DiskStore, "write", lambda store, identity, payload, tag: write(store, identity, payload)),
    ):
        old.finds("alice"), old.finds("alice", 1, "photo"), old.finds(None, 2, "photo")
    assert host.tenants_in_directory() == {None}
    server = host.start("processor")
    assert what_it_finds(server, None) == (True, True)
    assert what_it_finds(server, "alice") == (True, False)
    assert what_it_finds(server, "bob") == (False, False)
    host.erase("processor", "--salt", "alice", seen_by=[server])
    assert what_it_finds(server, "alice") == (False, False)


@full_except_on("0.35")
def test_a_backup_of_the_directory_does_not_bring_erased_media_back(host):
    server = host.start("processor")
    fill(server)
    shutil.copytree(host.places["processor"], backup := host.places["processor"].with_name("backup"))
    host.erase("processor", "--salt", "alice", seen_by=[server])
    shutil.copytree(backup, host.places["processor"], dirs_exist_ok=True)
    assert what_it_finds(server, "alice") == (False, False)


def test_each_private_request_has_identifiers_of_its_own(host):
    server = host.start()
    names = [OutputName.parse(server.send(question(None), params).keys[0]) for params in (PRIVATE, PRIVATE, None)]
    assert len(set(names)) == 3
    assert {name.shared for name in names} == {names[2]}


@pytest.mark.parametrize("set_up", ["transfer", *["manager"] * (LINE != "0.23")])
def test_salted_or_private_media_are_refused_where_another_cache_would_keep_their_outputs(host, set_up):
    server = host.start()
    config = server.renderer.config
    target = {"transfer": lambda: (config, "ec_transfer_config")}
    target["manager"] = lambda: (config.ec_manager_config, "encoder_cache_manager_cls")
    with mock.patch.object(*target[set_up]()):
        assert server.send(question(None)).keys
        assert server.send({"prompt": "Text", "cache_salt": "alice"}, PRIVATE).token_ids
        with pytest.raises(ValueError, match="cache_salt cannot be honoured"):
            server.send(question("alice"))
        with pytest.raises(ValueError, match="cache_store cannot be honoured"):
            server.send(question(None), PRIVATE)
