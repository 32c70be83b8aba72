"""The flags of examples/serve.sh, as vLLM's own parser reads them, and a tiny model for each recipe."""

import dataclasses
import os
import subprocess

from rigs import harness, tiny_models, tiny_quantised

# Each builds its model in a directory.
MODELS = {
    "dense": tiny_models.dense,
    "w8a8sc": lambda directory: (tiny_models.dense(directory), tiny_quantised.compress(directory)),
    "moe": lambda directory: (tiny_models.moe(directory), tiny_quantised.quantise(directory, "W8A8")),
    "vision": tiny_models.vision,
    "hybrid": tiny_models.hybrid,
    "hybrid-4-chips": lambda directory: tiny_models.hybrid(directory, max_ranks=4),
}


def engine_options(recipe, directory):
    """Those that the script's command line sets. A `vllm` that only prints its arguments takes the real one's place."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    (printer := directory / "vllm").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    printer.chmod(0o700)
    env = os.environ | {"PATH": f"{directory}:{os.environ['PATH']}"}
    _, _, *flags = subprocess.check_output([harness.EXAMPLES / "serve.sh", recipe], env=env, text=True).splitlines()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    given, for_the_server = parser.parse_known_args(flags)
    assert for_the_server == ["--host", "127.0.0.1", "--enable-prompt-tokens-details"]
    names = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    return {field.name: getattr(given, field.name) for field in dataclasses.fields(EngineArgs) if field.name in names}
