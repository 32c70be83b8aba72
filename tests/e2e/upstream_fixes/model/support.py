"""Single layers, run as a 310P's runner would run them."""

import torch

from vllm_ascend_cache.upstream import our_config
from vllm_ascend_cache.upstream_fixes import table

PLAIN = dict(rope_type="default", rope_theta=1e4)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=1024)
SECTIONS = dict(mrope_section=[24, 20, 20])
POSITIONS = [0, 1, 7, 300, 1023]


def rope(config, parameters=PLAIN, head_size=128, in_halves=True):
    """The first one of a model has the runner's buffers made for it."""
    from vllm.model_executor.layers.rotary_embedding import get_rope
    from vllm_ascend.ops.rotary_embedding import set_cos_and_sin

    config.model_config.hf_text_config.partial_rotary_factor = (
        parameters.get("partial_rotary_factor", 1) * head_size / config.model_config.get_head_size()
    )
    set_cos_and_sin(config, 1, 1, torch.float16, "npu")
    return get_rope(head_size, 1024, in_halves, parameters)


def fix(config, *layers):
    """Returns what enters the namespace."""
    table.install(table.Place.LAYERS, torch.nn.Sequential(*layers), config)
    return our_config.kv_repairs(config)


def rotation_error(layer):
    """The largest difference from vLLM's plain PyTorch, on the same table."""
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
    from vllm_ascend._310p.ops.rotary_embedding import set_mrope_apply_rotary_slices
    from vllm_ascend.ops.rotary_embedding import update_cos_sin

    if isinstance(layer, MRotaryEmbedding):
        positions = torch.tensor([POSITIONS, POSITIONS[::-1], POSITIONS[2:] + POSITIONS[:2]])
        set_mrope_apply_rotary_slices(layer.cos_sin_cache, positions, mrope_section=layer.mrope_section)
    else:
        update_cos_sin(positions := torch.tensor(POSITIONS))
    torch.manual_seed(0)
    both = torch.randn(len(POSITIONS), 6 * layer.head_size, device="cpu").to("npu")
    sizes = [4 * layer.head_size, 2 * layer.head_size]
    expected = layer.forward_native(positions, *both.clone().split(sizes, -1))
    got = layer(positions, *both.split(sizes, -1))
    assert [one.shape for one in got] == [one.shape for one in expected]
    return (torch.cat(got, 1) - torch.cat(expected, 1)).abs().max().item()


def yarn_error(layer, parameters):
    """The largest difference of its table from the one that transformers computes."""
    import transformers as hf
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    with torch.device("cpu"):
        config = hf.Qwen3Config(rope_parameters=dict(parameters), max_position_embeddings=4096)
        cos, sin = Qwen3RotaryEmbedding(config)(torch.zeros(1, dtype=torch.float32), torch.arange(4096)[None])
    return (layer.cos_sin_cache[:4096].cpu() - torch.cat((cos[0, :, :64], sin[0, :, :64]), 1)).abs().max().item()


def encoder_error(layer, scale):
    """The largest difference of a vision encoder's attention from PyTorch's."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 9, 2, 64, device="cpu")
    by_head = (one.float().transpose(1, 2) for one in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, scale=scale).transpose(1, 2)
    return (layer(*(one.to("npu") for one in (query, key, value))).cpu() - expected).abs().max().item()
