"""Each field of a request or of the configuration is keyed, or known not to need it."""

import dataclasses
from pathlib import Path

import pytest
import tomllib
import vllm.config
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest

from rigs.scheduler import engine_config
from vllm_ascend_cache.adapters.keys import keyed_options

REASONS = tomllib.loads(Path(__file__).with_name("fields.toml").read_text())
STRUCTS = {cls.__name__: cls for cls in (EngineCoreRequest, LoRARequest, SamplingParams, PoolingParams)}
ALWAYS_KEYED = {
    "ModelConfig": keyed_options.MODEL,
    "CacheConfig": keyed_options.CACHE,
    "MultiModalConfig": keyed_options.MEDIA,
    "AscendConfig": keyed_options.ASCEND,
}


def fields_of(kind):
    if kind in STRUCTS:
        return set(STRUCTS[kind].__struct_fields__)
    if kind == "AscendConfig":
        from vllm_ascend.ascend_config import init_ascend_config

        return set(vars(init_ascend_config(engine_config())))
    return {field.name for field in dataclasses.fields(getattr(vllm.config, kind))}


@pytest.mark.parametrize("kind", REASONS)
def test_no_field_is_unclassified(kind):
    keyed = {*ALWAYS_KEYED.get(kind, ()), *keyed_options.UNLESS_DEFAULT.get(kind, ())}
    explained = {name for names in REASONS[kind].values() for name in names.split()}
    assert fields_of(kind) - keyed - explained == set()
    assert keyed & explained == set()


@pytest.mark.parametrize("kind", keyed_options.UNLESS_DEFAULT)
def test_an_option_that_is_keyed_unless_it_is_at_its_default_has_a_false_one(kind):
    for field in dataclasses.fields(getattr(vllm.config, kind)):
        if field.name in keyed_options.UNLESS_DEFAULT[kind]:
            assert not (field.default_factory() if field.default is dataclasses.MISSING else field.default), field.name
