import pytest

from rigs import harness
from tests.e2e.upstream_fixes.support import IN_PROCESS, STOCK


@pytest.fixture(scope="package")
def stock(dense_model, tmp_path_factory):
    """For the tests that leave it alive."""
    options = dict(skip_tokenizer_init=True, enable_prompt_embeds=True)
    with harness.engine(dense_model, tmp_path_factory.mktemp("stock"), STOCK | IN_PROCESS, **options) as running:
        yield running
