"""Loads a model's tokenizer, without the model's own code and without an NPU."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ascend_cache.tools.json_lines import TraceError
from vllm_ascend_cache.tools.options import Refusal

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(model: str | None) -> "PreTrainedTokenizerBase":
    if model is None:
        raise TraceError("a request log with text needs --model, for its tokenizer")
    path = Path(model).expanduser()
    place = str(path.parent if path.is_file() else path) if path.exists() else model
    # Transformers imports torch, which would load torch_npu, and that fails where there is no driver.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Prompts come one at a time, and the stacks of a thread for each core would count against the memory limit.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        import jinja2  # noqa: F401
        from transformers import AutoTokenizer, PretrainedConfig
    except ImportError:
        raise Refusal("a request log with text needs `pip install transformers jinja2`") from None
    try:
        try:
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        except ImportError:
            # Some models' classes of configuration import torchvision, which fails beside another build of torch.
            model_type = PretrainedConfig.get_config_dict(place)[0].get("model_type", "")
            config = PretrainedConfig(model_type=model_type, name_or_path=place)
            tokenizer = AutoTokenizer.from_pretrained(place, config=config, trust_remote_code=False)
    except MemoryError:
        raise
    except Exception as error:  # Each kind of tokenizer, and each release of the hub's client, raises its own.
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(f"--model {model}: its tokenizer cannot be loaded: {cause}") from None
    # From a config.json alone, Transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise Refusal(f"--model {model}: it has no tokenizer files")
    return tokenizer
