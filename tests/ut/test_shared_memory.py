import errno
import os
import resource

import pytest

from vllm_ascend_cache.common import shared_memory


def test_a_python_without_memfd_create_shares_memory_too(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor, address = shared_memory.create(8)
    with open(descriptor, "rb") as file, shared_memory.attach(address) as mapped:
        mapped[:2] = b"ok"
        assert file.read() == b"ok" + bytes(6)
        assert not os.get_inheritable(descriptor)


def test_a_refusal_names_its_cause():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            shared_memory.create(8)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.value.errno == errno.EMFILE and "memfd_create" in str(raised.value)
