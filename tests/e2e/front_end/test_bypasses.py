"""Set-ups that go round the plugin keep each promise, or are refused."""

from unittest import mock

import pytest
from vllm import EngineArgs, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.sched.scheduler import Scheduler

from rigs import harness, no_engine
from vllm_ascend_cache.settings import SettingError


class OwnScheduler(Scheduler):
    pass


def test_the_rust_front_end_is_refused_only_where_it_would_run(dense_model, monkeypatch):
    arguments = EngineArgs(str(dense_model), **harness.BASE_OPTIONS, skip_tokenizer_init=True)
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(SettingError, match=r"Rust front end.*cache_store"):
        arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    assert arguments.create_engine_config(UsageContext.LLM_CLASS)
    monkeypatch.setenv("VLLM_ASCEND_CACHE_ENABLE", "0")
    assert arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def test_an_engine_that_the_rust_command_starts_is_refused(dense_model):
    arguments = EngineArgs(str(dense_model), **harness.BASE_OPTIONS, skip_tokenizer_init=True)
    with mock.patch("psutil.Process.name", return_value="vllm-rs"), pytest.raises(SettingError, match="Rust front end"):
        arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=True)


def test_a_scheduler_of_another_kind_is_refused_where_it_would_have_a_cache_or_an_adapter(configure):
    foreign = dict(scheduler_cls="argparse.Namespace")
    for options in {}, dict(enable_prefix_caching=False, enable_lora=True):
        with pytest.raises(SettingError, match=r"--scheduler-cls.*cache_store"):
            configure(**foreign, **options)


def test_a_priority_is_refused_under_a_users_scheduler(dense_model):
    llm, core = no_engine.llm(dense_model, ("generate",), skip_tokenizer_init=True, scheduler_cls=OwnScheduler)
    with pytest.raises(ValueError, match=r"cache_priority.*--scheduler-cls"):
        llm.generate([[5]], SamplingParams(extra_args={"cache_priority": 1}))
    llm.generate([[5]], SamplingParams(extra_args={"cache_priority": 0, "cache_store": 0}))
    assert len(core.take()) == 1
