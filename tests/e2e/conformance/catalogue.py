"""The models of the suite, and what each must do on each line. docs/models.md shows the same to users."""

from collections.abc import Callable
from typing import NamedTuple

from rigs.architectures import decoders, multimodal, poolers
from rigs.tiers import BLOCK
from vllm_ascend_cache.upstream.versions import LINES

HYBRID_BLOCK = 256


class Refusal(NamedTuple):
    # What the manual says.
    reason: str
    # A pattern that the start-up's error matches.
    error: str


class Model(NamedTuple):
    name: str
    architecture: str
    build: Callable
    task: str = "generate"
    # The tokens in a block of its KV cache. An encoder has none.
    block: int | None = BLOCK
    # The length to which its sliding window limits it.
    window: int | None = None
    # Prompt lengths, for a model that is too short for the usual ones.
    lengths: tuple[int, ...] = ()
    # By line.
    refusals: dict[str, Refusal] = {}  # noqa: RUF012
    # The line on which `make test` runs it.
    quick_on: str | None = None


def _everywhere(reason, error):
    return dict.fromkeys(LINES, Refusal(reason, error))


_NEEDS_BF16 = _everywhere("needs bf16", "does not support float16")

MODELS = (
    Model("Qwen2, Qwen2.5", "Qwen2ForCausalLM", decoders.qwen2),
    Model("Qwen3", "Qwen3ForCausalLM", decoders.qwen3),
    Model("Qwen3 with YaRN", "Qwen3ForCausalLM", decoders.qwen3_yarn),
    Model("Qwen3 MoE", "Qwen3MoeForCausalLM", decoders.qwen3_moe),
    Model("ERNIE 4.5 MoE", "Ernie4_5_MoeForCausalLM", decoders.ernie_moe),
    Model("Llama 3", "LlamaForCausalLM", decoders.llama, quick_on="0.23"),
    Model("Mistral with a window", "MistralForCausalLM", decoders.mistral, window=decoders.WINDOW),
    Model("Phi-4-mini", "Phi3ForCausalLM", decoders.phi),
    Model("GLM-4-9B", "GlmForCausalLM", decoders.glm),
    Model("GLM-4-0414", "Glm4ForCausalLM", decoders.glm_0414, refusals=_NEEDS_BF16),
    Model("Bloom", "BloomForCausalLM", decoders.bloom, refusals=_everywhere("ALiBi", "asks for ALiBi slopes")),
    Model("gpt-oss", "GptOssForCausalLM", decoders.gpt_oss, refusals=_everywhere("sinks", "asks for attention sinks")),
    Model("Gemma 2", "Gemma2ForCausalLM", decoders.gemma, refusals=_NEEDS_BF16),
    Model("Qwen2.5-VL", "Qwen2_5_VLForConditionalGeneration", multimodal.qwen2_5_vl),
    Model("Qwen3-VL", "Qwen3VLForConditionalGeneration", multimodal.qwen3_vl),
    Model("Qwen3.5, 3.6, 3.8", "Qwen3_5ForConditionalGeneration", multimodal.qwen3_5, block=HYBRID_BLOCK),
    Model("Qwen3.5, 3.6 MoE", "Qwen3_5MoeForConditionalGeneration", multimodal.qwen3_5_moe, block=HYBRID_BLOCK),
    Model("PaddleOCR-VL", "PaddleOCRVLForConditionalGeneration", multimodal.paddleocr_vl),
    Model("InternVL3.5-HF", "InternVLForConditionalGeneration", multimodal.internvl),
    Model("Qwen3-ASR", "Qwen3ASRForConditionalGeneration", multimodal.qwen3_asr),
    Model("Qwen3-Embedding", "Qwen3ForCausalLM", poolers.qwen3_embedding, "embed"),
    Model("Qwen3-VL-Embedding", "Qwen3VLForConditionalGeneration", poolers.qwen3_vl_embedding, "embed"),
    Model("Qwen3-Reranker", "Qwen3ForCausalLM", poolers.qwen3_reranker, "classify"),
    Model("Qwen3-VL-Reranker", "Qwen3VLForConditionalGeneration", poolers.qwen3_vl_reranker, "classify"),
    Model("BERT", "BertModel", poolers.bert, "embed", block=None, quick_on="0.35"),
    Model("ModernBERT", "ModernBertModel", poolers.modernbert, "embed", block=None, window=poolers.REACH),
    Model("bge-reranker", "XLMRobertaForSequenceClassification", poolers.xlm_roberta_reranker, "classify", block=None),
    Model("SigLIP 2", "SiglipModel", poolers.siglip, "embed", block=None, lengths=(9, 1, 40, poolers.SIGLIP_TOKENS)),
)
