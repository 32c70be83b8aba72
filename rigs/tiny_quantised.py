"""Turns a model that `rigs.tiny_models` has saved into a W8A8 checkpoint, laid out as msModelSlim would."""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from rigs.tiny_models import HEADS

# The kinds that load as they are. W8A8SC, the fourth, is written by `compress`.
KINDS = ("W8A8", "W8A8S", "W8A8_DYNAMIC")

# Embeddings, routers, the vision tower, the gated delta nets and the MTP head stay in FP16.
_QUANTISED = re.compile(r"model\..*\.(q|k|v|o|gate|up|down)_proj\.weight")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_ROW_PARALLEL = ("o_proj", "down_proj")
_DESCRIPTION = "quant_model_description.json"


def quantise(directory, kind):
    """Rewrites the model in place as one of `KINDS`. Experts become W8A8_DYNAMIC, the only kind that they have."""
    assert kind in KINDS
    tensors, kinds = _quantised(_take_weights(directory), kind)
    save_file(tensors, directory / "quant_model_weights.safetensors")
    _describe(directory, kind, kinds)


def compress(directory, num_ranks=1):
    """Rewrites the dense model in place as W8A8SC, for `--load-format sharded_state` on 1, 2 or 4 ranks.

    The weights are flattened but not compressed, so only the stand-in can run them.
    """
    tensors, kinds = _quantised(_take_weights(directory), "W8A8SC")
    for rank in range(num_ranks):
        shard = _fused({name: _share(name, tensor, rank, num_ranks) for name, tensor in tensors.items()})
        save_file(_as_state_dict(shard), directory / f"model-rank-{rank}-part-0.safetensors")
    _describe(directory, "W8A8SC", kinds | {name: "W8A8SC" for name in shard.keys() - kinds.keys()})


def _take_weights(directory):
    path = directory / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    path.unlink()
    return weights


def _describe(directory, kind, kinds):
    (directory / _DESCRIPTION).write_text(json.dumps({"model_quant_type": kind, "version": "1.0.0"} | kinds))


def _quantised(weights, kind):
    """Returns the checkpoint's tensors, and the kind of each."""
    tensors, kinds = dict(weights), dict.fromkeys(weights, "FLOAT")
    for name in filter(_QUANTISED.fullmatch, weights):
        layer = name.removesuffix(".weight")
        layer_kind = "W8A8_DYNAMIC" if ".experts." in layer else kind
        for part, tensor in _layer_tensors(layer, weights[name].float(), layer_kind).items():
            tensors[f"{layer}.{part}"], kinds[f"{layer}.{part}"] = tensor, layer_kind
    return tensors, kinds


def _layer_tensors(layer, weight, kind):
    row_scales = weight.abs().amax(1, keepdim=True) / 127
    values = (weight / row_scales).round().to(torch.int8)
    tensors = {"weight": values}
    if kind in ("W8A8", "W8A8_DYNAMIC"):
        tensors.update(weight_scale=row_scales, weight_offset=torch.zeros_like(row_scales))
    if kind != "W8A8_DYNAMIC":
        # In place of calibration. The offset is not zero, so that a lost or repeated `quant_bias` shows.
        input_scale, input_offset = 1 / 8 if layer.endswith("down_proj") else 1 / 24, 3
        tensors["input_scale"] = torch.tensor([input_scale], dtype=torch.float16)
        tensors["input_offset"] = torch.tensor([input_offset], dtype=torch.int8)
        tensors["quant_bias"] = (-input_offset * values.sum(1)).int()
        tensors["deq_scale"] = (row_scales.flatten() * tensors["input_scale"]).view(torch.int32).long()
    return tensors


def _share(name, tensor, rank, num_ranks):
    """The part of a tensor that one rank holds."""
    *_, layer, part = name.split(".")
    if layer in ("embed_tokens", "lm_head"):
        return F.pad(tensor, (0, 0, 0, -len(tensor) % 64)).chunk(num_ranks)[rank]
    if layer in _ROW_PARALLEL:
        return tensor.chunk(num_ranks, 1)[rank] if part == "weight" else tensor
    if layer.endswith("_proj") and not part.startswith("input_"):
        # With more ranks than KV heads, neighbours hold the same head.
        num_shares = min(num_ranks, HEADS["num_key_value_heads"]) if layer in ("k_proj", "v_proj") else num_ranks
        return tensor.chunk(num_shares)[rank * num_shares // num_ranks]
    return tensor


def _fused(tensors):
    """Joins the layers that vLLM runs as one."""
    tensors = dict(tensors)
    for whole, layers in _FUSED.items():
        for name in [name for name in tensors if f".{layers[0]}." in name]:
            parts = [tensors.pop(name.replace(layers[0], layer)) for layer in layers]
            tensors[name.replace(layers[0], whole)] = parts[0] if ".input_" in name else torch.cat(parts)
    return tensors


def _as_state_dict(shard):
    """A sharded_state file must hold every parameter and buffer of the running model."""
    state = {name: tensor.contiguous() for name, tensor in shard.items()}
    for name, weight in shard.items():
        if not name.endswith("_proj.weight"):
            continue
        layer = name.removesuffix(".weight")
        num_tiles = -(-weight.shape[0] // 128) * -(-weight.shape[1] // 256)
        state[name] = weight.flatten()
        state[f"{layer}.index"] = torch.zeros(8 * num_tiles, dtype=torch.int8)
        state[f"{layer}.info"] = torch.zeros(5, dtype=torch.int64)
        if layer.endswith(".qkv_proj"):
            attention = layer.replace("qkv_proj", "attn")
            state |= {f"{attention}._{scale}_scale": torch.tensor(1.0) for scale in ("q", "k", "v", "prob")}
    return state
