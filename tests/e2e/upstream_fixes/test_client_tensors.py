"""Embeddings and processed media from a client are served or refused, for any model. None ends the engine."""

import base64
import dataclasses
import io
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

from rigs import harness, media, media_models
from rigs.architectures import multimodal
from rigs.harness import LINE
from rigs.tiers import EXACT
from tests.e2e.upstream_fixes.support import STOCK, assert_ends_the_engine, on_lines_of
from vllm_ascend_cache.upstream import compat
from vllm_ascend_cache.upstream_fixes.client_tensors.trial import MARK

FATAL = "EngineCore encountered a fatal error"
LLAVA = dict(limit_mm_per_prompt={"image": 2}, enable_mm_embeds=True)
# The tokens and the width of one of its images.
EMBEDDED = 16, 256


def embedded(tensor):
    return {"prompt": "<image>?", "multi_modal_data": {"image": [tensor]}}


def test_a_marked_item_is_encoded_alone_and_without_its_mark(configure):
    from vllm.multimodal import utils

    def item(*names):
        return MultiModalKwargsItem(
            {one: MultiModalFieldElem(torch.ones(1), MultiModalBatchedField()) for one in names}
        )

    configure()
    items = [("image", item("pixels", *[MARK] * is_marked)) for is_marked in (0, 0, 1, 1, 0)]
    batches = [(size, list(inputs)) for _, size, inputs in utils.group_and_batch_mm_kwargs(items)]
    assert batches == [(size, ["pixels"]) for size in (2, 1, 1, 1)]


@pytest.mark.full
@on_lines_of("client_tensors.front_end")
def test_embeddings_of_a_type_that_the_device_lacks_end_a_stock_engine(tmp_path):
    media_models.llava(tmp_path / "model")
    with harness.engine(tmp_path / "model", tmp_path, STOCK, **LLAVA) as engine:
        assert_ends_the_engine(engine, FATAL, embedded(torch.ones(EMBEDDED).double()))


@pytest.mark.full
def test_embeddings_are_served_or_raise_their_cause(tmp_path):
    media_models.llava(tmp_path / "model")
    greedy = [dict(max_tokens=2, temperature=0)]
    with harness.engine(tmp_path / "model", tmp_path, **LLAVA) as engine:
        answer = engine.tokens([right := embedded(torch.ones(EMBEDDED).half())], greedy)
        for wrong in torch.ones(EMBEDDED).double(), torch.ones(EMBEDDED).cfloat():
            assert engine.run(_refusal, embedded(wrong)).startswith("image_embeds must")
        assert engine.tokens([right], greedy) == answer


def _refusal(llm, prompt):
    with pytest.raises(ValueError) as refusal:
        llm.generate(prompt)
    assert not llm.llm_engine.has_unfinished_requests()
    return str(refusal.value)


def spoilt(item):
    """Each with one change to one field."""
    changes = {
        "a row less": lambda data: data[1:],
        "a column less": lambda data: data[..., 1:],
        "twice the rows": lambda data: torch.cat([data, data]),
        "flat": torch.flatten,
        "one more axis": lambda data: data[None],
        "large": lambda data: data * 10**6,
        "negative": torch.neg,
        "zeros": torch.zeros_like,
        "not a number": lambda data: data.float() * torch.nan,
        "integers": lambda data: data.int(),
        "a list": lambda data: [data, data],
        "a number": lambda _: 3,
    }
    for name, element in item.items():
        yield f"no {name}", {other: item[other] for other in item if other != name}
        layout = dataclasses.replace(element.field, keep_on_cpu=not element.field.keep_on_cpu)
        yield f"{name} elsewhere", {**item, name: dataclasses.replace(element, field=layout)}
        yield f"{name} batched", {**item, name: dataclasses.replace(element, field=MultiModalBatchedField())}
        for label, change in changes.items() if torch.as_tensor(element.data).ndim else ():
            yield f"{name}: {label}", {**item, name: dataclasses.replace(element, data=change(element.data))}


@pytest.mark.full
@pytest.mark.parametrize(
    ("build", "mark"),
    [
        pytest.param(media_models.llava, "<image>", id="llava"),
        pytest.param(multimodal.paddleocr_vl, "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>", id="paddleocr_vl"),
        pytest.param(multimodal.qwen3_vl, media.IMAGE, id="qwen3_vl"),
    ],
)
def test_no_features_end_a_server_or_change_another_answer(build, mark, tmp_path):
    build(tmp_path / "model")
    codec = import_module(f"{compat.tokens_server().__package__}.mm_serde")
    options = dict(chat_template=media.TEMPLATE.replace(media.IMAGE, mark), enable_prefix_caching=True)
    options |= dict(enable_mm_embeds=True, skip_mm_profiling=True) | (
        {} if LINE == "0.23" else {"enable_scale_out": True}
    )
    with harness.server(tmp_path / "model", tmp_path, harness.FORK | EXACT, **options) as server:

        def generate(fields):
            features = rendered["features"] | {"kwargs_data": {"image": [codec.encode_mm_kwargs_item(fields)]}}
            # It would put the right grid back.
            features.pop("mm_metadata", None)
            greedy = dict(temperature=0, max_tokens=3)
            body = dict(token_ids=rendered["token_ids"], features=features, sampling_params=greedy)
            return server.post("/inference/v1/generate", **body)

        # The image is in the first block, so that a repeat hits it.
        messages = media.chat("", media.as_url(media.image(0, 64, 128, 3)))
        messages[0]["content"].append({"type": "text", "text": "Say. " * 30})
        rendered = server.post("/v1/chat/completions/render", messages=messages).raise_for_status().json()
        item = codec.decode_mm_kwargs_item(*rendered["features"]["kwargs_data"]["image"])
        chat = server.post(
            "/v1/chat/completions", messages=messages, temperature=0, max_tokens=3, return_token_ids=True
        )
        right = chat.raise_for_status().json()["choices"][0]["token_ids"]
        assert generate(item).raise_for_status().json()["choices"][0]["token_ids"] == right

        cases = {label: MultiModalKwargsItem(fields) for label, fields in spoilt(item)}
        with ThreadPoolExecutor(4) as pool:
            for _ in "cold", "after a hit":
                responses = dict(zip(cases, pool.map(generate, cases.values()), strict=True))
                assert {name: one.text for name, one in responses.items() if one.status_code not in (200, 400)} == {}
        refusals = [one.text for one in responses.values() if one.status_code == 400]
        assert len(refusals) > len(cases) / 2
        assert any("features must be what this model takes" in text for text in refusals)
        assert generate(item).raise_for_status().json()["choices"][0]["token_ids"] == right

        for tensor, status in (torch.ones(EMBEDDED).half(), 200), (torch.ones(EMBEDDED).double(), 400):
            torch.save(tensor, file := io.BytesIO())
            part = {"type": "image_embeds", "image_embeds": base64.b64encode(file.getvalue()).decode()}
            if build is media_models.llava:
                chat = server.post("/v1/chat/completions", messages=[{"role": "user", "content": [part]}], max_tokens=1)
                assert chat.status_code == status
