"""ckptd's own adapters reach a run only through what one outside the package could use."""

import ast
import functools

import pytest

import ckptd
import ckptd.adapter
from support.processes import ROOT

CLIENT = ROOT / "client" / "ckptd"
FILES = sorted((CLIENT / "_adapters").glob("*/*.py"))
PUBLIC = {"ckptd": ckptd.__all__, "ckptd.adapter": ckptd.adapter.__all__, "ckptd_common": ["names"]}
# They may also share the rules for folders, what ckptd knows of torch's objects, and the log.
SHARED = "_adapting", "_state", "_log"


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


@functools.cache
def private_names():
    """The private attributes and methods of the classes that an adapter gets to hold."""
    files = [CLIENT / "_checkpointer.py", CLIENT / "_saving" / "handle.py", *(CLIENT / "_adapting").glob("*.py")]
    names = {node.attr for path in files for node in nodes(path, ast.Attribute)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def trespasses(path):
    for node in nodes(path, ast.Import):
        yield from (alias.name for alias in node.names if alias.name.startswith("ckptd"))
    for node in nodes(path, ast.ImportFrom):
        is_inner = node.level > 2 and not (node.module or "").startswith(SHARED)
        if is_inner or (not node.level and node.module.startswith("ckptd")):
            yield from (alias.name for alias in node.names if alias.name not in PUBLIC.get(node.module, ()))
    private = private_names()
    yield from (n.attr for n in nodes(path, ast.Attribute) if n.attr in private and ast.unparse(n.value) != "self")


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_adapter_uses_nothing_private(path):
    assert list(trespasses(path)) == []


def test_the_check_can_fail(tmp_path):
    (tmp_path / "bad.py").write_text("from ..._rpc import added\nfrom ckptd._session import Start\nself.ckpt._session")
    assert list(trespasses(tmp_path / "bad.py")) == ["added", "Start", "_session"]
