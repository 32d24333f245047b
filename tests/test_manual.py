"""The manual's examples run, and its API page and links are complete."""

import re
from pathlib import Path
from types import ModuleType

import pytest
import torch
from tests.transformers import zoo

import shardplug
from shardplug.testing import assert_equals_dense

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


# The pages whose examples need no checks beyond their own, and are run here.
SIMPLE = ["concepts.md", "compiling.md", "clusters.md", "planning.md"]
# The test that runs each other page's examples.
RUN_BY = {
    "README.md": "test_manual.py::test_the_readme",
    "checkpoints.md": "checkpoint/test_export.py::test_the_examples_in_the_docs",
    "collectives.md": "test_differentiable.py::test_expert_routing_in_the_manual",
    "debugging.md": "authors/test_seeing.py::test_the_page_prints_what_it_shows",
    "interop.md": "interop/test_dcp.py::test_the_examples_in_the_docs",
    "lightning.md": "loops/test_lightning.py::test_the_examples_in_the_docs",
    "meshes.md": "test_manual.py::test_the_page_on_meshes",
    "migrating.md": "authors/test_migrating.py::test_the_code_runs",
    "modules.md": "sharding/test_docs.py::test_the_modules_page",
    "ops.md": "plugins/test_docs.py::test_the_examples_run",
    "parallel.md": "parallel/test_docs.py::test_the_recipes",
    "plugins.md": "plugins/test_docs.py::test_the_examples_run",
    "quantizing.md": "quant/test_sharding.py::test_the_manual",
    "recsys.md": "recsys/test_docs.py::test_the_manual",
    "rules.md": "test_manual.py::test_the_ops_in_the_guide",
    "sharders.md": "plugins/test_docs.py::test_the_examples_run",
    "testing.md": "sharding/test_docs.py::test_the_tests_on_the_testing_page",
    "trainer.md": "trainers/test_recipes.py::test_the_manual",
    "training.md": "loops/test_loaders.py::test_the_page_gives_what_one_process_gives",
    "transformers.md": "test_manual.py::test_the_hugging_face_example",
    "transports.md": "shm/test_docs.py::test_the_example_transport",
    "tutorial.md": "authors/test_tutorial.py::test_the_tutorial",
    "verifying.md": "verify/test_differences.py::test_the_manuals_example",
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(page, blocks=slice(None)):
    """The page's examples as a module. Its `printed` has what they printed."""
    module = ModuleType("example")
    module.printed = []
    module.print = module.printed.append
    for block in examples(page)[blocks]:
        exec(block, vars(module))
    return module


def test_every_page_with_examples_is_run():
    assert {page.name for page in PAGES if examples(page)} == {*SIMPLE, *RUN_BY}
    for page, test in RUN_BY.items():
        path, name = test.split("::")
        source = (ROOT / "tests" / path).read_text()
        assert f"def {name}(" in source, test
        # A call or a path has the page's name, which a docstring or a key above does not prove.
        assert re.search(rf'[(/] ?"(docs/)?{page}"', source), f"{path} does not read {page}"


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("page", SIMPLE)
def test_examples(page):
    assert run(f"docs/{page}").shardplug is shardplug


@pytest.mark.ranks(2)
def test_the_ops_in_the_guide():
    guide = run("docs/rules.md")
    shardplug.register_plugin(guide)
    x, y = torch.randn(3, 4), torch.randn(5, 4)
    assert_equals_dense(guide.project, x, y, torch.randn(5), gradients=False)
    packed = torch.randint(256, (5, 2), dtype=torch.uint8)
    assert_equals_dense(guide.int4_linear, x, packed, y[:, :2], 2, gradients=False, limit=12)
    assert_equals_dense(torch.cdist, x, y, limit=12)
    assert_equals_dense(torch.mv, x, torch.randn(4))


@pytest.mark.ranks(4)
def test_the_page_on_meshes():
    page = run("docs/meshes.md")
    shardplug.register_plugin(page)
    x = shardplug.full_tensor(page.x)
    torch.testing.assert_close(shardplug.full_tensor(page.y), (x @ torch.ones(4, 7)).relu())
    torch.testing.assert_close(shardplug.full_tensor(page.shares(page.x)), page.shares(x))


@pytest.mark.ranks(2)
def test_the_readme():
    readme = run("README.md")
    first, second = readme.printed
    assert first == [(3, 4), (2, 4)][torch.distributed.get_rank()]
    assert sorted(shardplug.group_of().exchange(second)) == [[16, 8], [17, 8]]
    assert isinstance(readme.model[0].weight.grad, shardplug.ShardedTensor)
    assert_equals_dense(readme.swiglu, torch.randn(3, 4), torch.randn(3, 4), gradients=False)


@pytest.mark.ranks(2)
def test_asking_for_the_transport():
    """tests/shm runs the page's other example."""
    assert run("docs/transports.md", slice(1)).printed in (["shm"], ["gloo"])


@pytest.mark.ranks(2)
def test_the_hugging_face_example(tmp_path, monkeypatch):
    """A folder with the model's name holds a tiny one, so the hub is not asked."""
    import tokenizers
    import transformers
    from safetensors.torch import save_model

    monkeypatch.chdir(tmp_path)
    folder = Path("HuggingFaceTB/SmolLM2-135M-Instruct")
    dense = zoo.build("llama", eos_token_id=None, max_position_embeddings=32)
    dense.config.architectures = [type(dense).__name__]
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(zoo.VOCABULARY)}, "w3")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    if torch.distributed.get_rank() == 0:
        dense.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        save_model(dense, folder / "model.safetensors")
    torch.distributed.barrier()
    expected = dense.generate(torch.tensor([[3]]), max_new_tokens=20)[0]
    assert run("docs/transformers.md").printed == [tokenizer.decode(expected)]


def test_every_public_name_is_in_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text()
    defined = vars(shardplug.errors).items()
    errors = [name for name, x in defined if isinstance(x, type) and issubclass(x, Exception)]
    assert [name for name in shardplug.__all__ + errors if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
