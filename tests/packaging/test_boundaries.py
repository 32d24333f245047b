"""The rules about private names that import-linter cannot see, as they are not imports."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
