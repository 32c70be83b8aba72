"""Models that generate from text. Heads and rotary settings are those of published models."""

import torch
import transformers as hf

from rigs.architectures.parts import DECODER, VOCAB, Tiny, create, save

# It ends within a block, so that the two limits cannot be confused.
WINDOW = 300
# For a model whose heads must fill its hidden size. Smaller weights keep its activations as large as the others'.
_WIDE = dict(hidden_size=512, initializer_range=0.05)


def _decoder(directory, model_class, sizes=DECODER, **settings):
    model = create(model_class, model_class.config_class(**sizes | settings))
    return Tiny(save(model, directory, original_format=True))


def qwen2(directory):
    """As published, it names a window and does not use it."""
    return _decoder(directory, hf.Qwen2ForCausalLM, sliding_window=64, use_sliding_window=False, **_WIDE)


def qwen3(directory):
    return _decoder(directory, hf.Qwen3ForCausalLM)


def qwen3_yarn(directory):
    rope = dict(rope_type="yarn", rope_theta=1e6, factor=4.0, original_max_position_embeddings=32768)
    return _decoder(directory, hf.Qwen3ForCausalLM, rope_parameters=rope, max_position_embeddings=131072)


def qwen3_moe(directory):
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, norm_topk_prob=True)
    return _decoder(directory, hf.Qwen3MoeForCausalLM, **experts)


def ernie_moe(directory):
    """ERNIE 4.5, whose router has a bias for each expert."""
    experts = dict(moe_num_experts=4, moe_k=2, moe_intermediate_size=128, moe_num_shared_experts=1)
    model = create(hf.Ernie4_5_MoeForCausalLM, hf.Ernie4_5_MoeConfig(moe_layer_start_index=1, **DECODER, **experts))
    router = model.model.layers[1].mlp.gate
    router.moe_statics.e_score_correction_bias.data = torch.tensor([[0.25, -0.125, 0, 0.5]])
    router.weight.data = (0.1 * torch.randn_like(router.weight)).half().float()
    return Tiny(save(model, directory, original_format=True))


def llama(directory):
    rope = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    rope.update(original_max_position_embeddings=8192)
    return _decoder(directory, hf.LlamaForCausalLM, rope_parameters=rope, max_position_embeddings=131072)


def mistral(directory):
    return _decoder(directory, hf.MistralForCausalLM, sliding_window=WINDOW)


def phi(directory):
    """Phi-4-mini, which rotates three quarters of each head with LongRoPE."""
    rope = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75)
    rope.update(short_factor=[1 + index / 48 for index in range(48)], long_factor=[1.0 + index for index in range(48)])
    lengths = dict(original_max_position_embeddings=4096, max_position_embeddings=131072)
    return _decoder(directory, hf.Phi3ForCausalLM, rope_parameters=rope, **lengths, **_WIDE)


def glm(directory):
    """GLM-4-9B, which rotates adjacent pairs in half of each head."""
    return _decoder(directory, hf.GlmForCausalLM)


def glm_0414(directory):
    return _decoder(directory, hf.Glm4ForCausalLM)


def bloom(directory):
    sizes = dict(vocab_size=VOCAB, hidden_size=256, n_layer=2, n_head=4, initializer_range=0.1)
    return _decoder(directory, hf.BloomForCausalLM, sizes)


def gpt_oss(directory):
    experts = dict(num_local_experts=4, num_experts_per_tok=2)
    return _decoder(directory, hf.GptOssForCausalLM, head_dim=64, sliding_window=4096, **experts)


def gemma(directory):
    return _decoder(directory, hf.Gemma2ForCausalLM)
