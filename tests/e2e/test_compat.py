"""private_names.py lists the private upstream names that the adapters use: all of them, and none that has gone."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

import vllm_ascend_cache
from rigs.harness import LINE
from tests.e2e import private_names

PACKAGE = Path(vllm_ascend_cache.__file__).parent
FILES = [path for name in ("adapters", "upstream", "upstream_fixes") for path in (PACKAGE / name).rglob("*.py")]
LISTED = [(one.owner, name) for one in private_names.PRIVATE_NAMES if LINE in one.lines for name in one.names.split()]


def is_private(name):
    return re.fullmatch(r"_[a-z]\w*", name) is not None


def foreign_private_names(path):
    """Those that a file overrides, patches, or uses without having defined them."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    overrides = {one.name for one in functions if "override" in map(ast.unparse, one.decorator_list)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {one.name for one in functions} | {node.id for node in nodes if isinstance(node, ast.Name)}
    own |= {one.attr for one in attributes if isinstance(one.ctx, ast.Store) and ast.unparse(one.value) == "self"}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    by_name = [one for one in calls if re.match(r"patches\.|overridden|(get|set|has)attr", ast.unparse(one.func))]
    patched = {arg.value for call in by_name for arg in call.args[1:2] if isinstance(arg, ast.Constant)}
    used = {one.attr for one in attributes} - own
    return set(filter(is_private, overrides | patched | used)) - {"_asdict", "_make", "_replace"}


@pytest.mark.parametrize(("owner", "name"), LISTED)
def test_a_private_name_still_exists(owner, name):
    import_module("vllm_ascend.ops")  # As a worker does first. The runners' imports are circular otherwise.
    cls = resolve_name(owner)
    if not hasattr(cls, name):
        upstream = (base for base in cls.__mro__ if base.__module__.startswith("vllm"))
        assert any(re.search(rf"self\.{name}\b *[:=]", inspect.getsource(one)) for one in upstream)


def test_the_adapters_use_no_private_name_that_is_not_listed():
    used = {name: path.name for path in FILES for name in foreign_private_names(path)}
    listed = {name for one in private_names.PRIVATE_NAMES for name in one.names.split()}
    assert len(used) > 20
    assert {name: file for name, file in used.items() if name not in listed} == {}


def test_no_upstream_field_is_read_with_a_default():
    ours = {"patches.py", "versions.py"}
    calls = [
        (path.name, ast.unparse(node))
        for path in FILES
        if path.name not in ours
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr" and len(node.args) == 3
    ]
    # Those that remain read attributes that we ourselves put on the observability config.
    assert [call for call in calls if "observability_config" not in call[1]] == []
