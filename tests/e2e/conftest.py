import logging

import pytest

from rigs import media_models, tiny_models
from rigs.harness import BASE_OPTIONS, LINE, inspect_models
from vllm_ascend_cache import settings


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if all(LINE in mark.args for mark in item.iter_markers("line"))]


@pytest.fixture(scope="session", autouse=True)
def inspected_models():
    inspect_models()


def _model_fixture(name):
    @pytest.fixture(scope="session", name=f"{name}_model")
    def directory(tmp_path_factory):
        path = tmp_path_factory.mktemp(name)
        getattr(tiny_models, name)(path)
        return path

    return directory


dense_model, hybrid_model, lookup_model, hybrid_lookup_model, vision_model = map(
    _model_fixture, ["dense", "hybrid", "lookup", "hybrid_lookup", "vision"]
)


@pytest.fixture(scope="session")
def omni_model(tmp_path_factory):
    media_models.omni(path := tmp_path_factory.mktemp("omni"))
    return path


@pytest.fixture
def messages(caplog):
    """What the plugin logs. A filter collects it, since vLLM removes handlers when it sets up its logging."""
    logger, collected = logging.getLogger("vllm.ascend_cache"), []

    def collect(record):
        collected.append(record.getMessage())
        return True

    logger.addFilter(collect)
    with caplog.at_level("INFO", logger.name):
        yield collected
    logger.removeFilter(collect)


@pytest.fixture
def configure(lookup_model, monkeypatch, messages):
    """Returns the configuration, and what the plugin logged."""
    from vllm import EngineArgs

    def run(env=(), model=None, **options):
        for name, value in dict(env).items():
            monkeypatch.setenv(settings.PREFIX + name, value)
        settings.current.cache_clear()
        messages.clear()
        arguments = EngineArgs(
            str(model or lookup_model), **BASE_OPTIONS | dict(skip_tokenizer_init=not model) | options
        )
        return arguments.create_engine_config(), list(messages)

    yield run
    settings.current.cache_clear()
