import re
import runpy
from pathlib import Path

import pytest
import torch.distributed as dist

ROOT = Path(__file__).parents[2]


@pytest.mark.ranks(2)
def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, printed = (ROOT / "docs/recsys.md").read_text(), []
    names = {"print": printed.append}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["pooled"].shape == (2, 40)
    assert f"```text\n{printed[0]}\n```" in text


@pytest.mark.ranks(3)
def test_the_example_follows_one_process(monkeypatch):
    monkeypatch.setattr("sys.argv", ["dlrm.py", "--steps", "20", "--samples", "64"])
    printed = []
    runpy.run_path(str(ROOT / "examples/dlrm.py"), {"print": printed.append}, "__main__")
    if dist.get_rank() == 0:
        assert float(re.search(r"at most (\S+)\.", printed[-1])[1]) < 1e-5
