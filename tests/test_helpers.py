"""The small public helpers that plugins share."""

import subprocess
import sys
import zlib

import pytest
import torch

import shardplug
from shardplug import Box, BoxTree, checksum, format_bytes, format_table


def test_a_size_takes_the_largest_unit_that_fits():
    sizes = [0, 999, 1000, 134_567_890, 2 * 10**9, 3 * 10**15]
    expected = ["0 bytes", "999 bytes", "1 kB", "134.6 MB", "2 GB", "3000 TB"]
    assert list(map(format_bytes, sizes)) == expected


def test_a_table_lines_up_its_columns():
    rows = [["name", "size", "note"], ["a", "1", ""]]
    assert format_table(rows) == "name  size  note\na     1"
    assert format_table(rows, align_right=[1]) == "name  size  note\na        1"
    assert format_table([]) == ""
    with pytest.raises(ValueError, match="shorter"):
        format_table([["a", "b"], ["c"]])


def test_formatting_needs_no_torch():
    code = "from shardplug import format_bytes, format_table; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" not in modules


@pytest.mark.parametrize("length", [0, 5, 2**22 + 3])
def test_a_checksum_is_the_crc_of_the_values(length):
    x = torch.rand(length)
    expected = f"torch.float32 [{length}] with checksum {zlib.crc32(x.numpy().tobytes()):08x}"
    assert checksum(x) == checksum(torch.nn.Parameter(x)) == expected


def test_a_checksum_depends_on_values_and_not_on_memory():
    x = torch.randn(3, 4, dtype=torch.complex64)
    one = x[:1, :1].conj()
    for view in (x.T, x[1:], x[:, ::2], x.conj(), one.imag, x[0, 0].expand(2)):
        assert checksum(view) == checksum(torch.tensor(view.tolist(), dtype=view.dtype))
    assert checksum(torch._efficientzerotensor(3)) == checksum(torch.zeros(3))
    assert len({checksum(y) for y in (x, x.conj(), x.view(4, 3), x.flip(0))}) == 4


@pytest.mark.ranks(2)
def test_a_checksum_refuses_a_tensor_whose_values_are_not_here():
    with pytest.raises(TypeError, match="takes a plain tensor"):
        checksum(shardplug.from_local(torch.ones(2), 0))
    with pytest.raises(NotImplementedError, match="meta"):
        checksum(torch.ones(2, device="meta"))


def test_a_tree_finds_exactly_the_boxes_that_overlap():
    grid = [Box((row, column), (2, 3)) for row in range(0, 20, 2) for column in range(0, 30, 3)]
    tree, numbers = BoxTree(grid), torch.arange(600).view(20, 30)
    for box in (Box.whole((20, 30)), Box((3, 4), (5, 1)), Box((2, 3), (2, 3)), Box((4, 4), (0, 2))):
        inside = set(box.of(numbers).flatten().tolist())
        assert len(inside) == box.numel()
        expected = [x for x in grid if inside.intersection(x.of(numbers).flatten().tolist())]
        assert sorted(tree.overlapping(box)) == expected
    with pytest.raises(ValueError, match="must be disjoint"):
        list(BoxTree(grid[:1] * 5).overlapping(grid[0]))
