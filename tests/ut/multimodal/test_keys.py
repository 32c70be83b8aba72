import dataclasses
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.metrics.series import MEDIA_METRICS, media_series
from vllm_ascend_cache.multimodal.digest import digest
from vllm_ascend_cache.multimodal.ids import MediaIds
from vllm_ascend_cache.multimodal.owners import Access
from vllm_ascend_cache.multimodal.shared import SharedCache

ANYONE = Access()


@dataclasses.dataclass
class Size:
    height: int


def values():
    """No two are the same to a processor."""
    scalars = [None, False, True, 0, 1, 0.0, -0.0, 1.0, 2**70, 2**70 + 1, "", "0", "\x01", b"\x01", "None", "\ud800"]
    containers = [[], {}, [None], [[]], [[], []], [[[]]], {"0": 1}, {0: 1}, [1], {"a.b": 1}, {"a": {"b": 1}}]
    containers += [["ab", "c"], ["a", "bc"], {"height": 1}, Size(1), Size(2), torch.float16, "torch.float16"]
    arrays = [np.zeros(shape, kind) for shape in ((), (0,), (4,), (2, 2)) for kind in ("f2", "i2", ">i2")]
    tensors = [torch.zeros(shape, dtype=kind) for shape in ((), (4,), (2, 2)) for kind in (torch.half, torch.bfloat16)]
    images = [Image.new(mode, size) for mode in ("L", "P", "RGB", "YCbCr") for size in ((2, 4), (4, 2))]
    return [*scalars, *containers, *arrays, *tensors, *images]


def test_no_value_passes_for_another():
    for (left, one), (right, other) in itertools.combinations([(value, digest(value)) for value in values()], 2):
        assert one != other, (left, right)


def test_equal_values_have_equal_digests_however_they_lie_in_memory():
    assert list(map(digest, values())) == list(map(digest, values()))
    for square in np.arange(9).reshape(3, 3), torch.arange(9).view(3, 3):
        assert digest(square.T) == digest(square.T.reshape(9).reshape(3, 3)) != digest(square)


@pytest.mark.parametrize("value", [object(), print, np.array([None]), torch.eye(2).to_sparse()], ids=type)
def test_a_value_that_cannot_be_keyed_never_hits(value):
    assert digest({"option": value}) != digest({"option": value})


def test_an_id_stands_for_the_media_that_last_came_with_it():
    ids = MediaIds()
    assert ids.key_of(ANYONE, "photo") is None
    for key in "first", "second":
        ids.remember(ANYONE, "photo", key)
        assert ids.key_of(ANYONE, "photo") == key


def test_servers_share_an_id_until_it_comes_with_other_media(tmp_path):
    metrics = MetricGroup(partial(media_series, "processor"), MEDIA_METRICS, lambda one: Publisher(one, None, "", 0))
    one, other = (MediaIds(SharedCache(tmp_path, 1 << 20, bytes(32), metrics)) for _ in range(2))
    one.remember(ANYONE, "photo", "first")
    other.remember(ANYONE, "photo", "first")
    assert (one.key_of(ANYONE, "photo"), other.key_of(ANYONE, "photo")) == ("first", "first")
    other.remember(ANYONE, "photo", "second")
    assert (one.key_of(ANYONE, "photo"), other.key_of(ANYONE, "photo")) == (None, None)
