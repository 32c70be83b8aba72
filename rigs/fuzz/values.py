"""Extreme and ill-typed values for a JSON schema. The only URLs among them are data: URLs."""

import base64
import io
import math

import torch

from rigs import media

FLOATS = [0.0, -0.0, 1e-320, 1e-9, 0.5, 1.0, 2.0, -2.0, 1e29, 1e39, 1e308, -1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "a", "0", "-1", "\0", "\ud800", "é\U0001f600", "x" * 3000, "(", "[a-c]{2}", "{}", "{{ 1 }}", "\n"]
TEXTS += ['{"type": "string"}', 'root ::= "a"', "root ::= root", "<|endoftext|>", "<|image_pad|>", media.IMAGE]
TEXTS += ['{"type": "integer", "multipleOf": 7}', '{"$ref": "#/missing"}', '{"enum": []}', 'start: "a"', r"(a)\1"]

# The schema has no names for what these objects hold. They are the ones that vLLM, a processor or the plugin reads.
_TRANSFER = ["do_remote_decode", "do_remote_prefill", "max_offload_tokens", "kv_load_tiers", "ascend_cache"]
_TRANSFER += ["mrope_position_delta", "remote_prefill_cached_tokens", "prompt_token_ids", "_p_side_truncated"]
_EXTRA = ["cache_priority", "cache_ttl", "cache_priorty", "kv_transfer_params", "ec_transfer_params"]
_EXTRA += ["kv_cache_report_mode", "prefix_lm_len"]
_PROCESSING = ["min_pixels", "max_pixels", "size", "size.longest_edge", "patch_size", "merge_size", "do_resize"]
_PROCESSING += ["temporal_patch_size", "do_rescale", "do_normalize", "image_std", "rescale_factor", "fps", "image"]
NAMES = {
    "kv_transfer_params": _TRANSFER,
    "ascend_cache": ["version", "num_blocks", "namespace"],
    "vllm_xargs": _EXTRA,
    "extra_args": _EXTRA,
    "mm_processor_kwargs": [*_PROCESSING, "images_kwargs"],
    "images_kwargs": _PROCESSING,
    "size": ["shortest_edge", "longest_edge"],
    "media_io_kwargs": ["image", "video"],
    "image": ["rgba_background_color", "image_mode"],
    "video": ["num_frames", "fps", "frames_indices", "total_num_frames", "duration"],
    **dict.fromkeys(["mm_hashes", "mm_placeholders", "kwargs_data"], ("image", "video", "audio")),
}


def as_text(tensor):
    torch.save(tensor, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def _nested(depth):
    return [_nested(depth - 1)] if depth else []


class Values:
    def __init__(self, random, schemas, vocab, width):
        self._random, self._schemas = random, schemas
        edges = [2**power + step for power in (31, 63, 64) for step in (-1, 0)]
        self._integers = [0, 1, 1, 2, 3, 7, 20, -1, -2, vocab - 1, vocab, vocab + 1, *edges, -(2**63), -(2**64), 10**40]
        self._token_names = [str(token) for token in (0, 5, -1, vocab - 1, vocab, 2**64)] + ["a"]

        pictures = [media.image(1, 64, 64, 3), media.image(2), media.image(3, 1, 1, 3), media.image(4, 2, 900, 3)]
        pictures += [media.image(5, 64, 64, 4), media.image(6, 64, 64).convert("P")]
        self.urls = [*map(media.as_url, pictures), "data:image/png;base64,AAAA", "data:,"]
        frame = media.as_url(pictures[0], "JPEG").partition(",")[2]
        self.urls += ["data:video/jpeg;base64," + ",".join([frame] * count) for count in (1, 4)]

        rows = torch.randn(140, width, generator=torch.Generator().manual_seed(0))
        tensors = [rows, rows[:1], rows[:7].half(), rows[:0], rows[:4, :5], rows[0], rows[:4].long(), rows[:4] * 6e3]
        tensors += [rows[:4] * math.nan, rows[:4].bfloat16(), rows[:4].to_sparse(), rows[:4].repeat(1, 2)]
        self.tensors = [as_text(tensor.clone()) for tensor in tensors]
        self.grids = [
            as_text(torch.tensor(grid)) for grid in ([1, 4, 4], [1, 8, 8], [1, 1, 16], [0, 0, 0], [1, -4, -4])
        ]

    def resolved(self, schema):
        while "$ref" in schema:
            schema = self._schemas.get(schema["$ref"].rpartition("/")[2], {})
        return schema

    def of(self, schema, name, depth=0):
        """Mostly of the right type, since the rest seldom gets past the server's own validation."""
        choose, schema = self._random.choice, self.resolved(schema) if isinstance(schema, dict) else {}
        if depth > 6 or self._random.random() < 0.1:
            return self._anything(name, depth)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self.of(choose([one for one in options if one.get("type") != "null"] or options), name, depth)
        if "const" in schema or "enum" in schema:
            return choose(schema.get("enum") or [schema.get("const")])
        match schema.get("type"):
            case "boolean":
                return choose([True, True, False])
            case "integer":
                return self._integer(name)
            case "number":
                return choose(FLOATS)
            case "string":
                return self._text(name)
            case "array":
                return [self.of(schema.get("items"), name, depth + 1) for _ in range(choose([0, 1, 1, 2, 3]))]
            case "object":
                return self._object(schema, name, depth)
        return self._anything(name, depth)

    def _integer(self, name):
        number = self._random.choice(self._integers)
        # Thousands of answers are allowed, and only take long.
        return 4 if name == "n" and 7 <= number < 2**30 else number

    def _text(self, name):
        if name.endswith("url"):
            return self._random.choice(self.urls)
        return self._random.choice(self.tensors if name.endswith(("embeds", "data")) else TEXTS)

    def _object(self, schema, name, depth):
        if fields := schema.get("properties"):
            names = [*schema.get("required", ()), *self._random.sample(sorted(fields), min(2, len(fields)))]
            return {one: self.of(fields.get(one), one, depth + 1) for one in names}
        known = self._token_names if name == "logit_bias" else NAMES.get(name, TEXTS)
        names = self._random.choices(known, k=self._random.choice([1, 1, 2]))
        return {one: self.of(schema.get("additionalProperties"), one, depth + 1) for one in names}

    def _anything(self, name, depth):
        choose = self._random.choice
        if name in NAMES and depth <= 6 and self._random.random() < 0.5:
            return self._object({}, name, depth)
        number = self._integer(name)
        scalars = [None, True, False, number, number, choose(FLOATS), self._text(name)]
        return choose([*scalars, [choose(scalars)], {"a": choose(scalars)}, choose([[], {}, _nested(200)])])
