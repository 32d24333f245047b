"""`new-plugin`: a project made from the files in `_template`."""

import argparse
import keyword
import os
import re
import shutil
import string
import sys
from importlib import resources
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardplug.hookspecs import API_VERSION

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "gitignore": ".gitignore",
    "plugin.py": "src/${package}/__init__.py",
    "test_plugin.py": "tests/test_plugin.py",
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "new-plugin",
        help="start a plugin project",
        description="Write a plugin with an op, a sharder and tests into the new folder NAME.",
    )
    parser.add_argument("name", metavar="NAME", help="the plugin's name, such as my-ops")
    parser.set_defaults(command=_new_plugin, parser=parser)


def _new_plugin(options: argparse.Namespace) -> int:
    name, folder = options.name, Path(options.name)
    stem = re.sub(r"^shardplug_", "", name.lower().replace("-", "_"))
    package = f"shardplug_{stem}"
    if problem := _problem(name, package):
        options.parser.error(problem)
    values = {"name": name, "package": package, "api": API_VERSION}
    values["distribution"] = package.replace("_", "-")
    try:
        _write(folder, values)
    except OSError as error:
        print(f"shardplug new-plugin: cannot make {name}/: {error.strerror}", file=sys.stderr)
        return 1
    print(f"Wrote {name}/, with the plugin in src/{package}/__init__.py. Next:\n")
    for command in (f"cd {name}", 'pip install -e ".[test]"', "pytest", f"shardplug check {name}"):
        print(f"  {command}")
    return 0


def _write(folder: Path, values: dict[str, str]) -> None:
    """Make the folder with all its files, or leave nothing."""
    folder.mkdir()
    try:
        for source, target in _FILES.items():
            text = resources.files(__package__).joinpath("_template", f"{source}.in").read_text()
            path = folder / string.Template(target).substitute(values)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(string.Template(text).substitute(values))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _problem(name: str, package: str) -> str | None:
    """Why a new plugin cannot have this name, if it cannot."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        return (
            f"{name!r} cannot name a package. Start with a letter, and go on with letters, digits "
            "and single - or _ between them, as in my-ops"
        )
    if keyword.iskeyword(name):
        return f"{name!r} cannot name a package, as it is a Python keyword"
    if os.path.lexists(name):
        return f"{name} already exists here, and is left as it is. Choose another name"
    if name in entry_points(group="shardplug").names or name == "shardplug" or find_spec(package):
        return f"{name!r} or its package {package} is already installed. Choose another name"
    return None
