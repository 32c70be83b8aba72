"""The W8A8 and MoE operators compute what their floating-point equivalents do."""

import pytest
import torch
import torch_npu
from torch import Tensor


def random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.float().abs().amax(-1) / 127
    return (weight / scales[..., None]).round().to(torch.int8), scales


def error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.cpu().float() - expected).norm() / expected.norm())


def test_a_dynamic_product_is_close_to_the_plain_one() -> None:
    x, weight, bias = random(5, 64), random(32, 64), random(32)
    values, scales = quantised(weight)
    rows, row_scales = torch_npu.npu_dynamic_quant(x.npu())
    product = torch_npu.npu_quant_matmul(
        rows, values.npu().T, scales.npu(), pertoken_scale=row_scales, bias=bias.npu(), output_dtype=torch.float16
    )
    assert error(product, x.float() @ weight.float().T + bias) < 0.02


def test_static_and_compressed_products_are_close_to_the_plain_one() -> None:
    x, weight = random(5, 64), random(32, 64)
    values, scales = quantised(weight)
    steps_per_unit, offset = 24, 10
    factors, offsets = (torch.full((64,), value).half().npu() for value in (steps_per_unit, offset))
    rows = torch_npu.npu_quantize(x.npu(), factors, offsets, torch.qint8, -1, False)
    bias = (-offset * values.sum(1)).int().npu()
    scale_bits = (scales / steps_per_unit).view(torch.int32).long().npu()

    product = torch_npu.npu_quant_matmul(rows, values.npu().T, scale_bits, bias=bias, output_dtype=torch.float16)
    assert error(product, x.float() @ weight.float().T) < 0.02
    index = torch.zeros(8, dtype=torch.int8).npu()
    compressed = torch_npu.npu_matmul_compress_dequant(rows, values.flatten().npu(), index, bias, scale_bits)
    assert torch.equal(compressed, product)


@pytest.mark.parametrize("is_quantised", [False, True])
def test_each_token_gets_the_weighted_sum_of_its_experts(is_quantised: bool) -> None:
    x, logits, weights = random(6, 64), random(6, 4), random(4, 32, 64)
    logits[:, 1] = -20  # An expert that gets no rows.
    probs, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(logits.npu(), k=2)
    modes = dict(drop_pad_mode=0, quant_mode=-1, row_idx_type=0)
    rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(
        x.npu(), experts, active_num=12, expert_num=4, active_expert_range=[0, 4], **modes
    )
    if is_quantised:
        values, scales = (part.npu() for part in quantised(weights))
        products = torch_npu.npu_quant_grouped_matmul_dequant(rows, values, scales, ends, quant_mode="pertoken")
    else:
        grouping = dict(group_list=ends, split_item=2, group_type=0, group_list_type=0)
        (products,) = torch_npu.npu_grouped_matmul([rows], [weights.npu().mT], **grouping)

    best = logits.float().softmax(-1).topk(2)
    expected = torch.einsum("tk,tkoi,ti->to", best.values, weights.float()[best.indices], x.float())
    assert error(torch_npu.npu_moe_token_unpermute(products, places, probs), expected) < 0.02
