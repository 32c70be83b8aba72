from collections.abc import Iterator

import pytest
import torch
from torch_npu import simulation


@pytest.fixture(autouse=True, scope="session")
def context() -> None:
    """Gives the main thread the ACL context that a worker has."""
    torch.npu.set_device(0)


@pytest.fixture
def strict() -> Iterator[None]:
    """Holds the test to the product's rules, and leaves no copy in flight for the next one."""
    with simulation.strict():
        yield
    torch.npu.synchronize()
