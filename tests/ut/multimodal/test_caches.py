import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import compress
from pathlib import Path
from string import ascii_lowercase

import pytest

from rigs.waiting import wait_until
from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.metrics.series import MEDIA_METRICS, media_series
from vllm_ascend_cache.multimodal import scratch
from vllm_ascend_cache.multimodal.in_memory import MemoryCache
from vllm_ascend_cache.multimodal.shared import SharedCache
from vllm_ascend_cache.storage.disk.index import transaction
from vllm_ascend_cache.storage.disk.store import SUBDIRECTORY

PAGE = 4096


class Cache:
    """Either kind, with sizes in pages. On disk an item's header takes one of them."""

    def __init__(self, directory, pages, namespace=bytes(32)):
        self.metrics = MetricGroup(
            partial(media_series, "encoder"), MEDIA_METRICS, lambda series: Publisher(series, None, "", 0)
        )
        self.is_shared = directory is not None
        budget = pages * PAGE
        self.inner = (
            SharedCache(directory, budget, namespace, self.metrics)
            if directory
            else MemoryCache(budget, len, self.metrics)
        )

    def put(self, **pages):
        items = {key: key[-1].encode() * (count - self.is_shared) * PAGE for key, count in pages.items()}
        self.inner.put_many({key: [memoryview(data)] if self.is_shared else data for key, data in items.items()})

    def get(self, *keys):
        found = self.inner.get_many(keys)
        assert all(set(bytes(data)) == set(key[-1].encode()) for key, data in found.items())
        return list(found)

    def held(self, keys):
        """Unlike `get`, it leaves the order of eviction alone."""
        if not self.is_shared:
            return [key for key in keys if key in self.inner._items]
        return list(compress(keys, self.inner._storage.contains(list(self.inner._identities(keys).values()))))

    def evicted_by(self, **pages):
        before, num_evictions = self.held(ascii_lowercase), self.metrics.values["evictions"]
        self.put(**pages)
        evicted = sorted(set(before) - set(self.held(before)))
        assert self.metrics.values["evictions"] == num_evictions + len(evicted)
        return evicted


@pytest.fixture(params=["in memory", "shared"])
def cache(request, tmp_path):
    return Cache(tmp_path if request.param == "shared" else None, pages=8)


def test_an_insert_counts_what_it_evicted_and_a_get_refreshes(cache):
    assert cache.evicted_by(a=2, b=2, c=2, d=2) == []
    assert cache.get("b", "a", "z") == ["b", "a"]
    assert cache.evicted_by(e=3) == ["c", "d"]
    assert cache.evicted_by(f=2) == ["b"]
    assert cache.get(*"abcdef") == ["a", "e", "f"]
    assert (cache.metrics.values["evictions"], cache.metrics.values["bytes"]) == (3, 7 * PAGE)


def test_an_item_larger_than_the_budget_is_skipped_and_evicts_nothing(cache):
    assert cache.evicted_by(a=4, z=9, b=4) == [] and cache.get(*"abz") == ["a", "b"]


def test_inserting_a_key_again_counts_it_once(cache):
    assert cache.evicted_by(a=4, b=4) == cache.evicted_by(a=4) == [] and cache.evicted_by(c=4) == ["b"]


def test_clear_frees_everything(cache):
    cache.put(a=2, b=2)
    cache.inner.clear()
    assert cache.get("a", "b") == [] and cache.metrics.values["bytes"] == 0 and cache.evicted_by(c=8) == []


def test_a_write_that_is_put_off_holds_up_only_a_get_of_its_own_key(tmp_path):
    cache = Cache(tmp_path, pages=8)
    cache.put(z=2)
    with ThreadPoolExecutor(1) as pool:
        with transaction(tmp_path / SUBDIRECTORY):  # As another process might hold it.
            cache.inner.put_later("a", [memoryview(b"a" * PAGE)])
            assert pool.submit(cache.get, "b").result(timeout=30) == []
            own = pool.submit(cache.get, "a")
            assert not wait([own], timeout=0.05).done
        assert own.result() == ["a"]


def test_a_write_that_is_put_off_does_not_outlive_a_clear(tmp_path):
    cache = Cache(tmp_path, pages=8)
    cache.inner.put_later("a", [memoryview(b"a" * PAGE)])
    cache.inner.clear()
    assert cache.get("a") == [] and cache.metrics.values["bytes"] == 0


def test_accounting_is_exact_under_threads(cache):
    sizes = {key: 2 + index % 3 for index, key in enumerate("abcdefghij")}

    def work(seed):
        rng = random.Random(seed)
        for _ in range(40):
            cache.put(**{key: sizes[key] for key in rng.sample(list(sizes), 2)})
            cache.get(*rng.sample(list(sizes), 3))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    cache.put()
    assert 0 < sum(sizes[key] for key in cache.get(*sizes)) * PAGE == cache.metrics.values["bytes"] <= 8 * PAGE


def test_users_of_a_directory_share_items_and_a_budget_but_not_across_namespaces(tmp_path):
    one, twin, other = Cache(tmp_path, 6), Cache(tmp_path, 6), Cache(tmp_path, 6, namespace=b"x" * 32)
    one.put(**{"../../\0a": 2, "b": 2})
    assert twin.get("../../\0a") and not other.get("../../\0a")
    other.put(c=2, d=2)
    assert one.held(["../../\0a", "b"]) == ["../../\0a"]
    assert other.metrics.values["evictions"] == 1
    twin.inner.clear()
    assert not one.get("../../\0a") and other.get("c", "d") == ["c", "d"]


USER = """
import sys, time
from pathlib import Path
from vllm_ascend_cache.multimodal import scratch
path = Path(sys.argv[2])
print(scratch.create(path) if sys.argv[1] == "create" else scratch.use(path), flush=True)
time.sleep(99)
"""


def user(*arguments):
    process = subprocess.Popen([sys.executable, "-c", USER, *arguments], stdout=subprocess.PIPE, text=True)
    return process, process.stdout.readline().strip()


def test_a_scratch_directory_outlives_any_one_user_and_goes_with_the_last(tmp_path):
    (orphan := tmp_path / f"{scratch._PREFIX}orphan").mkdir()
    (foreign := tmp_path / "foreign").mkdir()
    creator, name = user("create", tmp_path)
    directory = Path(name)
    with creator, user("use", directory)[0] as other:
        assert not orphan.exists() and not directory.stat().st_mode & 0o077
        Cache(directory, 8).put(a=2)
        creator.kill()
        creator.wait()
        scratch._remove_if_unused(directory)
        assert Cache(directory, 8).get("a") == ["a"]
        other.kill()
    wait_until(lambda: list(tmp_path.iterdir()) == [foreign])
