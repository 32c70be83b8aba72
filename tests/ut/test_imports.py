"""The import contracts of pyproject.toml keep the packages in layers. This keeps single modules out of circles."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = "vllm_ascend_cache"


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_by(source, modules):
    """Imports inside a function or under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "A relative import would escape this check."
            for alias in node.names:
                child = f"{node.module}.{alias.name}"
                yield child if child in modules else node.module


def find_circle(sources):
    graph = {module: set(imported_by(source, sources)) for module, source in sources.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_module_imports_itself_through_others():
    sources = {name_of(path): path.read_text("utf-8") for path in (ROOT / PACKAGE).rglob("*.py")}
    assert find_circle(sources) is None


@pytest.mark.parametrize("hiding", ["def later():", "if TYPE_CHECKING:"])
def test_a_hidden_circle_through_a_package_is_found(hiding):
    assert set(find_circle({"a": f"{hiding}\n    from a import b", "a.b": "from a import NAME"})) == {"a", "a.b"}
