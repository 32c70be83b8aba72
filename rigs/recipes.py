"""The flags of each recipe of `serve`, as vLLM's own parser reads them, and a tiny model for each."""

import argparse
import dataclasses

from rigs import tiny_models, tiny_quantised
from vllm_ascend_cache.tools import serve
from vllm_ascend_cache.tools.serve.plan import Plan

# Each builds its model in a directory.
MODELS = {
    "dense": tiny_models.dense,
    "w8a8sc": lambda directory: (tiny_models.dense(directory), tiny_quantised.compress(directory)),
    "moe": lambda directory: (tiny_models.moe(directory), tiny_quantised.quantise(directory, "W8A8")),
    "vision": tiny_models.vision,
    "hybrid": tiny_models.hybrid,
    "hybrid-4-chips": lambda directory: tiny_models.hybrid(directory, max_ranks=4),
}


def plan(*arguments):
    """That of `vllm-ascend-cache serve`."""
    serve.add_parser((parser := argparse.ArgumentParser()).add_subparsers())
    args, others = parser.parse_known_args(["serve", *map(str, arguments)])
    args.other_flags = others
    return Plan(args)


def flags(recipe):
    """Those for `vllm serve`, after the model, the host and the port."""
    return plan("model", "--recipe", recipe).replica(0).arguments[7:]


def engine_options(recipe):
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    given, _ = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_known_args(flags(recipe))
    names = {flag.removeprefix("--").replace("-", "_") for flag in flags(recipe)}
    return {field.name: getattr(given, field.name) for field in dataclasses.fields(EngineArgs) if field.name in names}
