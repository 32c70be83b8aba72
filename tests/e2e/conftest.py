import pytest

from tests.e2e import tiny_models
from tests.e2e.harness import LINE


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if all(LINE in mark.args for mark in item.iter_markers("line"))]


def _model_fixture(name):
    @pytest.fixture(scope="session", name=f"{name}_model")
    def directory(tmp_path_factory):
        path = tmp_path_factory.mktemp(name)
        getattr(tiny_models, name)(path)
        return path

    return directory


dense_model, hybrid_model, lookup_model, hybrid_lookup_model = map(
    _model_fixture, ["dense", "hybrid", "lookup", "hybrid_lookup"]
)
