"""The rules about private names that import-linter cannot see, as they are not imports."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import shardplug

ROOT = Path(__file__).parents[2]
# Attributes that a package reads from torch's objects, and whose names shardplug also uses.
TORCHS_OWN = {"shardplug_interop": {"_process_group"}}


def private_names(path, package):
    """The dotted names in a file that start at `package` and have a private part."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
        for name in names:
            if re.fullmatch(rf"{package}(\.\w+)*\._[^\W_]\w*(\.\w+)*", name):
                yield f"{path.relative_to(ROOT)}:{node.lineno}: {name}"


def test_the_core_keeps_torchs_private_names_in_one_file():
    files = [path for path in ROOT.glob("core/**/*.py") if any(private_names(path, "torch"))]
    assert files == [ROOT / "core/shardplug/_torch.py"]


def test_plugins_use_no_private_name_of_shardplug():
    files = list(ROOT.glob("plugins/*/shardplug_*/**/*.py"))
    assert files
    assert [use for path in files for use in private_names(path, "shardplug")] == []


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def private_members(tree):
    """The underscore attributes that the classes in this code define, or set on their instances."""
    names = set()
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for item in kind.body:
            if isinstance(item, ast.FunctionDef):
                names.add(item.name)
            elif isinstance(item, ast.Assign | ast.AnnAssign):
                targets = item.targets if isinstance(item, ast.Assign) else [item.target]
                parts = (part for target in targets for part in ast.walk(target))
                names.update(part.id for part in parts if isinstance(part, ast.Name))
        for node in ast.walk(kind):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.update([node.attr] if is_self(node.value) else [])
    return {name for name in names if re.match(r"_[^\W_]", name)}


def uses_of(members, tree):
    """Where this code touches one of these attributes, other than one of its own on `self`."""
    own = private_members(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in members:
            if not (is_self(node.value) and node.attr in own):
                yield f"{node.lineno}: {ast.unparse(node)}"
        elif isinstance(node, ast.Call | ast.Subscript):
            found = re.match(
                r"(?:\w{3}attr\(.*, |vars\(.*\)(?:\[|\.get\())'(\w+)'", ast.unparse(node)
            )
            if found and found[1] in members:
                yield f"{node.lineno}: {ast.unparse(node)}"


@pytest.fixture(scope="module")
def core_members():
    """The underscore attributes of the public classes, which are those that a plugin is handed."""
    public = [getattr(m, name) for m in (shardplug, shardplug.rules) for name in m.__all__]
    classes = {base for kind in public if inspect.isclass(kind) for base in kind.__mro__}
    trees = (
        ast.parse(inspect.getsource(c)) for c in classes if c.__module__.startswith("shardplug.")
    )
    return set().union(*map(private_members, trees))


def test_plugins_touch_no_private_attribute_of_shardplugs_classes(core_members):
    assert [
        f"{path.relative_to(ROOT)}:{use}"
        for path in ROOT.glob("plugins/*/shardplug_*/**/*.py")
        for use in uses_of(
            core_members - TORCHS_OWN.get(path.parent.name, set()), ast.parse(path.read_text())
        )
    ] == []


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("x._layout", 1),
        ("getattr(x, '_layout', None)", 1),
        ("vars(x)['_layout']", 1),
        ("class Mine(ShardedTensor):\n  def f(self): return self._layout", 1),
        ("class Mine:\n  def f(self, x): self._layout = x._layout", 1),
        ("class Mine:\n  def f(self, x): self._layout = x._version", 0),
    ],
)
def test_a_private_attribute_is_noticed(core_members, code, count):
    assert len(list(uses_of(core_members, ast.parse(code)))) == count
