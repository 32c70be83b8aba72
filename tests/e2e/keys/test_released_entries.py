"""What 456a1eb stored is found again if it was right, and not if a fix has changed its KV.

An entry hits if its namespace and its key are equal, and tests/ut has fixtures of the format. So this compares those.
"""

import hashlib
import struct
from contextlib import chdir

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rigs import harness, media
from rigs.architectures import decoders, multimodal
from rigs.harness import IS_POST_RELEASE, LINE
from rigs.tiers import disk, entries

pytestmark = [pytest.mark.full, pytest.mark.skipif(IS_POST_RELEASE, reason="Each build has its own namespaces.")]

TEXT = {"prompt_token_ids": [*range(20, 250), *range(250, 20, -1), *range(100, 170)]}
PICTURE = {"prompt": media.IMAGE + "One, two. " * 53, "multi_modal_data": {"image": [media.image(0)]}}
PROMPTS = {
    decoders.qwen3: [TEXT, TEXT | {"cache_salt": "tenant"}],
    multimodal.qwen3_vl: [PICTURE],
    multimodal.qwen3_5: [PICTURE],
    decoders.qwen3_yarn: [TEXT],
}
# By line and model: the start of the namespace, and a digest of the keys, of what `store` left with 456a1eb installed.
RELEASED = {
    ("0.23", "qwen3"): ("51f3a24a603efae0", "6500e81a3bb98c25"),
    ("0.23", "qwen3_vl"): ("3658d8d7cea5f0af", "e9b7b5f047fa8c65"),
    ("0.23", "qwen3_5"): ("1191ee4456ee9cd8", "fd49cf9f99797503"),
    ("0.23", "qwen3_yarn"): ("1fd83403c7ed3b12", "cb8da3e66fb827aa"),
    ("0.30", "qwen3"): ("9c4db5ec8d4d26c5", "63cf679aa9a203e6"),
    ("0.30", "qwen3_vl"): ("8b3de3b33e1c9d42", "b0fdf29487a5f3de"),
    ("0.30", "qwen3_5"): ("b3dffc77d7dddc8e", "4ec7defb0b1ba5e7"),
    ("0.35", "qwen3"): ("8fa6143310c72495", "1b5f614a03573c48"),
    ("0.35", "qwen3_vl"): ("82ab7091bb65882d", "cb8b3e491514acc5"),
}


def save(build, directory):
    """With weights that are the same on any CPU, which those that torch draws are not."""
    options, path, rng = build(directory).options, directory / "model.safetensors", np.random.default_rng(0)
    shapes = sorted((name, weight.shape) for name, weight in load_file(path).items())
    weights = {name: torch.from_numpy(rng.integers(-128, 128, shape) / 1024).half() for name, shape in shapes}
    save_file(weights, path, {"format": "pt"})
    return options


def store(build, directory):
    """Returns the tokens that each prompt found cached."""
    model, env = directory / "model", disk(directory / "disk")
    options = save(build, model) | dict(kv_offloading_size=0.05, worker_extension_cls="", skip_mm_profiling=True)
    # An image's key covers the name that the model is given by.
    with chdir(directory), harness.engine(model.name, directory, env, **options) as engine:
        outputs = [engine.generate([prompt], [dict(max_tokens=1)])[0] for prompt in PROMPTS[build]]
    return [output.num_cached_tokens for output in outputs]


def stored(directory):
    headers = [path.read_bytes()[:4096] for path in entries(directory / "disk")]
    (namespace,) = {header[24:56] for header in headers}
    keys = sorted(header[72 : 72 + struct.unpack_from("<H", header, 12)[0]] for header in headers)
    return namespace.hex()[:16], hashlib.sha256(b"".join(keys)).hexdigest()[:16]


@pytest.mark.parametrize("build", PROMPTS, ids=lambda build: build.__name__)
def test_only_a_model_whose_kv_has_changed_misses(build, tmp_path):
    if (released := RELEASED.get((LINE, build.__name__))) is None:
        pytest.skip("456a1eb could not serve this model on this line.")
    store(build, tmp_path)
    namespace, keys = stored(tmp_path)
    assert keys == released[1]
    assert (namespace == released[0]) == (build is not decoders.qwen3_yarn)
