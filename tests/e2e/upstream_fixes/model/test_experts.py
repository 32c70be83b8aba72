"""What a model's experts ask for is served rightly, or refused with its cause."""

from types import SimpleNamespace

import pytest
import torch

from rigs import harness
from rigs.architectures import decoders
from rigs.harness import LINE
from tests.e2e.upstream_fixes.model.support import fix
from tests.e2e.upstream_fixes.support import on_lines_of, without
from vllm_ascend_cache.settings import SettingError

NUM_EXPERTS, TOP_K = 16, 3
UNGROUPED = dict(use_grouped_topk=False, num_expert_group=None, topk_group=None)
ROUTERS = {
    "ERNIE 4.5": dict(scoring_func="softmax", **UNGROUPED),
    "MiniMax-M2": dict(scoring_func="sigmoid", **UNGROUPED),
    "Ling 2": dict(scoring_func="sigmoid", use_grouped_topk=True, num_expert_group=4, topk_group=2),
    "GLM-4.5": dict(scoring_func="sigmoid", use_grouped_topk=True, num_expert_group=1, topk_group=1),
}


def routed_layer(name, bias_size=0.2):
    """As much of a layer as chooses experts."""
    torch.manual_seed(0)
    bias = bias_size * torch.randn(NUM_EXPERTS, dtype=torch.float32, device="cpu")
    options = ROUTERS[name] | dict(top_k=TOP_K, renormalize=True, routed_scaling_factor=1.0)
    options["e_score_correction_bias"] = bias.to("npu")
    if LINE == "0.23":
        from vllm_ascend._310p.fused_moe.fused_moe import AscendFusedMoE310

        torch.nn.Module.__init__(layer := object.__new__(AscendFusedMoE310))
        vars(layer).update(options, custom_routing_function=None, router=None, options=options)
    else:
        from vllm_ascend._310p.fused_moe.grouped_topk_router import AscendGroupedTopKRouter310

        layer = torch.nn.Module()
        layer.router, layer.options = AscendGroupedTopKRouter310(global_num_experts=NUM_EXPERTS, **options), options
    return layer


def routing_error(layer):
    """The largest difference of an expert's weight from the one that such a model defines."""
    logits = torch.randn(64, NUM_EXPERTS, device="cpu").to("npu")
    if LINE == "0.23":
        from vllm_ascend._310p.fused_moe.experts_selector import select_experts

        names = [*layer.options, "custom_routing_function"]
        weights, experts = select_experts(logits, logits, **{name: vars(layer)[name] for name in names})
    else:
        weights, experts = layer.router._compute_routing(logits, logits, None)
    rows = zip(logits.cpu().float(), experts.tolist(), weights.tolist(), strict=True)
    pairs = [(expected_weights(row, layer.options), dict(zip(*chosen, strict=True))) for row, *chosen in rows]
    return max(abs(ours.get(one, 0) - right.get(one, 0)) for right, ours in pairs for one in range(NUM_EXPERTS))


def expected_weights(logits, options):
    scores = (logits.softmax(0) if options["scoring_func"] == "softmax" else logits.sigmoid()).tolist()
    ranks = [score + bias for score, bias in zip(scores, options["e_score_correction_bias"].tolist(), strict=True)]
    size = NUM_EXPERTS // (options["num_expert_group"] or 1)
    groups = [range(start, start + size) for start in range(0, NUM_EXPERTS, size)]
    groups.sort(key=lambda group: sum(sorted(ranks[one] for one in group)[-2:]))
    allowed = [one for group in groups[-(options["topk_group"] or 1) :] for one in group]
    chosen = sorted(allowed, key=ranks.__getitem__)[-TOP_K:]
    return {one: scores[one] / sum(scores[each] for each in chosen) for one in chosen}


@on_lines_of("model.expert_bias")
@pytest.mark.parametrize("name", ROUTERS)
def test_a_bias_counts_only_for_the_choice(building, name):
    config, layer, was_wrong = building(), routed_layer(name), name != "GLM-4.5"
    assert (routing_error(layer) > 0.01) == was_wrong
    assert bool(fix(config, layer)) == was_wrong
    assert routing_error(layer) < 0.01


def test_a_bias_of_zeros_was_right_already(building):
    config, layer = building(), routed_layer("ERNIE 4.5", bias_size=0)
    assert fix(config, layer) == set()
    assert routing_error(layer) < 0.01


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("the activation gelu", dict(activation="gelu")),
        ("biases", dict(has_bias=True)),
        ("a limit", dict(swiglu_limit=7.0)),
    ],
)
def test_experts_that_are_no_plain_swiglu_are_refused(building, cause, options):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    def layer(activation="silu", **fields):
        (one := torch.nn.Module()).moe_config = object.__new__(FusedMoEConfig)
        vars(one.moe_config).update(fields, activation=MoEActivation(activation))
        return one

    with pytest.raises(SettingError, match=f"310P: 1 asks for experts with {cause}"):
        fix(building(), layer(), layer(**options))


@on_lines_of("model.ignored_experts")
def test_stock_leaves_out_the_biases_of_experts(building):
    from vllm_ascend._310p.fused_moe import fused_moe, moe_mlp

    building(is_stock=True)
    x, up, down = (torch.randn(shape, device="cpu").to("npu") / 8 for shape in [(2, 64), (1, 64, 128), (1, 64, 64)])
    rows = dict(hidden_states=x, group_list=torch.tensor([2]), group_list_type=0, activation="silu", swiglu_limit=0)

    def output(bias):
        up_bias, down_bias = torch.full((1, 128), bias), torch.full((1, 64), bias)
        layer = SimpleNamespace(w13_weight=up, w2_weight=down, w13_bias=up_bias, w2_bias=down_bias)
        weights = SimpleNamespace(w1=up, w2=down, w1_bias=up_bias, w2_bias=down_bias, w1_scale=None, w2_scale=None)
        inputs = SimpleNamespace(**rows, layer=layer, weights=weights, quant=SimpleNamespace(is_quant=False))
        if LINE == "0.23":
            return moe_mlp.unified_apply_mlp(mlp_compute_input=inputs).tolist()
        return moe_mlp.apply_moe_mlp(inputs, object.__new__(fused_moe.AscendUnquantizedFusedMoEMethod310))[0].tolist()

    with torch.device("npu"):
        assert output(0.0) == output(1.0)


@pytest.mark.full
def test_gpt_oss_is_refused_for_its_experts_too(tmp_path):
    options = decoders.gpt_oss(tmp_path / "model").options | without("model.ignored_attention")
    with pytest.raises(AssertionError), harness.engine(tmp_path / "model", tmp_path, **options):
        pass
    assert "asks for experts with biases" in (tmp_path / "engine.log").read_text()
