"""The manual's examples run, and its API page and links are complete."""

import re
from pathlib import Path
from types import ModuleType

import pytest
import torch

import shardplug
from shardplug.testing import assert_equals_dense

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def run(page):
    module = ModuleType("example")
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, vars(module))
    return module


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("page", ["concepts", "training", "compiling", "clusters"])
def test_examples(page):
    assert run(f"docs/{page}.md").shardplug is shardplug


@pytest.mark.ranks(2)
def test_the_ops_in_the_guide():
    guide = run("docs/rules.md")
    shardplug.register_plugin(guide)
    x, y = torch.randn(3, 4), torch.randn(5, 4)
    assert_equals_dense(guide.project, x, y, torch.randn(5), gradients=False)
    assert_equals_dense(torch.cdist, x, y, limit=12)
    assert_equals_dense(torch.mv, x, torch.randn(4))


@pytest.mark.ranks(2)
def test_the_plugin_in_the_readme():
    readme = run("README.md")
    shardplug.register_plugin(readme)
    assert_equals_dense(readme.swiglu, torch.randn(3, 4), torch.randn(3, 4), gradients=False)


def test_every_public_name_is_in_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text()
    errors = [name for name, value in vars(shardplug.errors).items() if isinstance(value, type)]
    assert [name for name in shardplug.__all__ + errors if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
