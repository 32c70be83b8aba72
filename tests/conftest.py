import pytest

from rigs.simulation.runtime import SimulatedRuntime


@pytest.fixture
def runtime():
    runtime = SimulatedRuntime()
    yield runtime
    runtime.stop()
