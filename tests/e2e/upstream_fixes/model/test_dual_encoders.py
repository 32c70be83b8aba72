"""A text and an image in one step of SigLIP."""

import pytest

from rigs import harness
from rigs.architectures import poolers
from tests.e2e.conformance import judging
from tests.e2e.upstream_fixes.support import IN_PROCESS, STOCK

pytestmark = pytest.mark.full


@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=pytest.mark.line("0.23"))], ids=["ours", "stock"])
def test_text_beside_an_image(stock, tmp_path):
    tiny = poolers.siglip(tmp_path / "model")
    # A length of 1 stands for an image. An engine in the caller's process takes all three in one step.
    samples = [tiny.sample(length) for length in (9, 1, 40)]
    with harness.engine(tmp_path / "model", tmp_path, IN_PROCESS | (STOCK if stock else {}), **tiny.options) as engine:
        outputs = judging.pool(engine, samples, "embed")
    errors = [judging.vector_error(tiny.reference, *pair) for pair in zip(samples, outputs, strict=True)]
    assert [error < judging.TOLERANCE for error in errors] == [not stock, True, not stock]
