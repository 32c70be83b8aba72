"""What stock does with the requests that we refuse. When a test fails, upstream has changed, and a check may go."""

import string

import pytest
import torch

from rigs import harness, media
from rigs.lookup import VOCAB
from tests.e2e.upstream_fixes.support import STOCK, assert_ends_the_engine, on_lines_of, with_tokenizer, without
from vllm_ascend_cache.upstream import compat

pytestmark = pytest.mark.full

FATAL = "EngineCore encountered a fatal error"


@pytest.mark.line("0.30")
def test_bad_words_are_ignored_without_a_tokenizer(stock):
    every_letter = dict(bad_words=list(string.ascii_letters))
    plain, forbidding = stock.tokens(
        [[1]] * 2, [dict(temperature=0, max_tokens=8, **each) for each in ({}, every_letter)]
    )
    assert plain == forbidding


@pytest.mark.line("0.23", "0.35")
def test_an_option_that_is_out_of_range_ends_the_engine(dense_model, tmp_path):
    options = dict(stop_token_ids=[2**40], min_tokens=1) if compat.is_before("0.35") else dict(max_tokens=2**63 - 1)
    with harness.engine(dense_model, tmp_path, STOCK, skip_tokenizer_init=True) as engine:
        assert_ends_the_engine(engine, FATAL, {"prompt_token_ids": [1]}, options)


@on_lines_of("requests.prompts")
def test_embeddings_of_another_width_end_the_engine(dense_model, tmp_path):
    """On our engine without the check, since stock 0.35 takes no embeddings at all."""
    options = dict(skip_tokenizer_init=True, enable_prompt_embeds=True) | without("requests.prompts")
    with harness.engine(dense_model, tmp_path, **options) as engine:
        assert_ends_the_engine(engine, FATAL, {"prompt_embeds": torch.ones(3, 5).half()})


@pytest.mark.line("0.23", "0.30")
def test_a_token_that_only_the_tokenizer_has_ends_the_engine(dense_model, tmp_path):
    with harness.engine(dense_model, tmp_path, STOCK, tokenizer=harness.REAL_MODEL) as engine:
        assert_ends_the_engine(engine, FATAL, {"prompt_token_ids": [1, 2 * VOCAB]})


@on_lines_of("requests.lora")
def test_an_adapter_without_files_ends_the_engine(dense_model, tmp_path):
    adapter = dict(lora_name="empty", lora_int_id=1, lora_path=str(tmp_path))
    with harness.engine(dense_model, tmp_path, STOCK, skip_tokenizer_init=True, enable_lora=True) as engine:
        assert_ends_the_engine(engine, "adapter_config.json", {"prompt_token_ids": [1]}, adapter=adapter)


@on_lines_of("requests.grammars")
def test_a_grammar_that_does_not_compile_ends_the_engine(dense_model, tmp_path):
    from vllm.sampling_params import StructuredOutputsParams

    options = dict(structured_outputs=StructuredOutputsParams(json=""))
    with harness.engine(dense_model, tmp_path, STOCK, tokenizer=str(with_tokenizer(tmp_path)["tokenizer"])) as engine:
        assert_ends_the_engine(engine, "compile_grammar", "A", options)


def _decode_as_the_engine_does(llm, options):
    import msgspec
    from vllm import SamplingParams
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    prompt = {"type": "token", "prompt_token_ids": [1]}
    request = llm.llm_engine.input_processor.process_inputs("1", prompt, SamplingParams(**options), ("generate",))
    with pytest.raises(msgspec.ValidationError) as raised:
        MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(request.sampling_params))
    return str(raised.value)


@on_lines_of("requests.transport")
def test_the_front_end_sends_what_the_engine_cannot_decode(stock):
    assert "extra_args" in stock.run(_decode_as_the_engine_does, dict(extra_args={5: 1}))


def _num_image_tokens(llm, prompt):
    (rendered,) = llm.llm_engine.renderer.render_cmpl([prompt])
    return rendered["mm_placeholders"]["image"][0].length


@on_lines_of("requests.processing")
@on_lines_of("requests.media")
def test_processor_options_enlarge_an_image_without_bound_and_end_the_engine(vision_model, tmp_path):
    length, picture = 128, media.image(0, 64, 64, 3)
    huge = {"size": {"shortest_edge": 2**21, "longest_edge": 2**22}}
    options = dict(max_model_len=length, limit_mm_per_prompt={"image": 1, "video": 0})
    with harness.engine(vision_model, tmp_path, STOCK, **options) as engine:
        assert engine.run(_num_image_tokens, media.prompt("", picture, mm_processor_kwargs=huge)) > 8 * length
        assert_ends_the_engine(engine, FATAL, media.prompt("", picture, mm_processor_kwargs={"patch_size": 8}))
