"""`make gpu`, as far as it runs with no card."""

import pytest
import torch
from tests.devices import __main__ as command
from tests.devices.hardware import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "sim", reason="the command itself is running")


def test_with_no_card_it_says_so_and_stops(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(command, "obstacle", None)
    assert command.main([]) == 1
    assert "No GPU can be used, so nothing was run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cards", "version", "expected"),
    [
        (1, (2, 27), [(4, "NCCL_HOSTID")]),
        (1, (2, 30), [(4, "NCCL_MULTI_RANK_GPU_ENABLE"), (4, "NCCL_HOSTID")]),
        (2, (2, 27), [(2, None), (4, "NCCL_HOSTID")]),
        (8, (2, 30), [(8, None)]),
    ],
)
def test_the_ways_to_use_the_cards(cards, version, expected):
    assert [(x.ranks, next(iter(x.env), None)) for x in command.ways(cards, version)] == expected


@pytest.mark.filterwarnings("ignore")  # DTensor and `barrier` warn of what they assume of a device
def test_it_falls_back_to_one_rank_and_reports_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(command, "obstacle", lambda way, device: "Duplicate GPU detected")
    monkeypatch.setattr(command, "passes", lambda way, device, arguments: False)
    assert command.main(["--device", "sim"]) == 1
    out = capsys.readouterr().out
    assert "where a plain all-reduce fails: Duplicate GPU detected" in out
    assert "The tests FAILED on 1 ranks" in out
    assert "| Added to `linear` | shardplug |" in out
    assert "| Training step, 1 x 2 tokens | shardplug |" in out
    assert out.count("| DTensor |") == 6
