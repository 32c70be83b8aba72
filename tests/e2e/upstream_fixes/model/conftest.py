from contextlib import ExitStack
from importlib import import_module
from unittest import mock

import pytest
import torch
import transformers as hf
from vllm.config import set_current_vllm_config

from vllm_ascend_cache.upstream_fixes import table


@pytest.fixture
def building(configure, monkeypatch):
    """Returns a configuration. Until the test ends, layers are built for it as in a worker, on the device."""

    from vllm.model_executor import custom_op
    from vllm.model_executor.layers import rotary_embedding
    from vllm.utils.torch_utils import set_default_torch_dtype

    import_module("vllm_ascend.ops")  # As a worker does first. The runners' imports are circular otherwise.
    from vllm_ascend import utils
    from vllm_ascend._310p.ops import rotary_embedding as on_310p
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl
    from vllm_ascend.ops import rotary_embedding as shared

    def start(is_stock=False, **options):
        config, _ = configure(**options)
        stack.enter_context(set_current_vllm_config(config))
        utils.register_ascend_customop(config)
        if not is_stock:
            table.install(table.Place.BEFORE_LAYERS)
        stack.enter_context(set_default_torch_dtype(torch.float16))
        stack.enter_context(torch.device("npu"))
        return config

    # On 0.23, YaRN asks the runner what kind of step this is.
    monkeypatch.setattr(shared, "_EXTRA_CTX", mock.Mock(is_draft_model=False))
    # So that the fixes' wrappers end with the test.
    multimodal = rotary_embedding.MRotaryEmbedding
    for patched in AscendAttentionBackendImpl, shared.AscendYaRNRotaryEmbedding, multimodal:
        monkeypatch.setattr(patched, "__init__", patched.__init__)
    monkeypatch.setattr(multimodal, "_compute_inv_freq", multimodal._compute_inv_freq)
    monkeypatch.setattr(hf.PaddleOCRTextModel, "config_class", hf.PaddleOCRTextModel.config_class)
    # Upstream keeps all of this for as long as a process lives, and so for one model.
    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", {})
    for name in "_cos", "_sin", "_cos_slice", "_sin_slice", "_cos_sin_cache", "_cos_cache", "_sin_cache":
        monkeypatch.setattr(shared, name, None)
    for name in "_mrope_cos_slice", "_mrope_sin_slice":
        monkeypatch.setattr(on_310p, name, None)
    for name in "_IS_VL_MODEL", "_HAS_ROPE":
        monkeypatch.setattr(utils, name, None)
    monkeypatch.setattr(utils, "_ASCEND_CUSTOMOP_IS_REIGISTERED", False)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(custom_op.op_registry_oot, clear=True))
        yield start
