"""The manual's table of models says what the suite expects."""

import re

from rigs.harness import ROOT
from tests.e2e.conformance.catalogue import MODELS
from vllm_ascend_cache.upstream.versions import LINES


def outcome(model, line):
    if line in model.refusals:
        return f"Refused: {model.refusals[line].reason}"
    return "Right, within its window" if model.window else "Right"


def caches(model):
    if not model.block or model.refusals.keys() == set(LINES):
        return "None"
    return "Device, tiers" if model.task == "generate" else "Device"


def test_the_table_has_every_model_and_claims_only_what_the_suite_expects():
    section = (ROOT / "docs/models.md").read_text().partition("## Tested models")[2].partition("\n## ")[0]
    head, *rows = (row.split(" | ") for row in re.findall(r"^\| (.*) \|$", section, re.MULTILINE))
    assert head == ["Model", "Architecture", "KV caches", *LINES]
    for model, row in zip(MODELS, rows, strict=True):
        assert row[:3] == [model.name, f"`{model.architecture}`", caches(model)]
        for line, cell in zip(LINES, row[3:], strict=True):
            assert cell == outcome(model, line), f"{model.name} on {line}"
