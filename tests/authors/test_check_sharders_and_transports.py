"""`shardplug check`, on sharders and transports that are wrong in known ways."""

import json

import pytest
from tests.authors.test_check import run
from tests.plugins.fakes import Site

#: By name: the status, and what the report must say.
SHARDERS = {
    "ZeroesAWeight": ("failed", "just after sharding, state_dict()['weight'] differs"),
    "DropsTheBias": ("failed", "it was sharded, output differs", "Linear(in_features=", "2 ranks"),
    "DoublesAGradient": ("failed", "the gradient of 'weight' differs"),
    "DetachesItsInput": ("failed", "the gradient of args[0] is None"),
    "LosesAKey": ("failed", "keys in state_dict() is ['weight'], but"),
    "RenamesAKey": ("failed", "keys in state_dict() is ['0.bias', '0.weight'], but"),
    "SavesItsShard": ("failed", "state_dict()['weight'] differs", "'shape' do not match"),
    "LoadsNothing": ("failed", "after loading the dense state_dict, state_dict()['bias'] differs"),
    "KeepsAnOldBias": ("failed", "after a step of SGD, output differs"),
    "NeedsEqualShards": ("failed", "output differs", "out_features=5"),
    "NeedsARowOnEachRank": ("failed", "output differs", "out_features=1"),
    "Unfreezes": ("failed", "the gradient of 'weight' is tensor", "but dense gives None"),
    "CastsToFloat32": ("failed", "torch.float32 != torch.float64"),
    "ForgetsEvalMode": ("failed", "in eval mode, in which it was sharded, output differs"),
    "NeverTrains": ("failed", "in train mode, output differs"),
    "UntiesWeights": ("failed", "the gradient of '0.weight' differs", "Tanh"),
    "ProposesAWrongPlan": ("failed", "output differs", "came from its `propose`"),
    "Crashes": ("failed", "RuntimeError", "This was the sharded module, in eval mode"),
    "SumsLocalGradients": ("failed", "the gradient of 'weight' differs"),
    "NeedsOneBatch": ("failed", "differs"),
    "WrongWithAnArgument": ("failed", "step of SGD, state_dict()['weight']", "sample 1 of"),
    "Declines": ("unchecked", "declined all", "shardplug_sample_modules"),
    "SuitsNothing": ("unchecked", "accepts no sample", "shardplug_sample_modules"),
    "RefusesUnequalShards": ("passed", "ValueError: the ranks must divide the outputs"),
    "AveragesLocalGradients": ("passed",),
    "SplitsTables": ("passed",),
    "RenamesAParameter": ("passed",),
    "AssumesRankZero": ("passed",),  # until it meets a subgroup
}
#: By name: the options, the status, and what the report must say.
TRANSPORTS = {
    "StartsLate": ("via-StartsLate --strict --ranks 2", "passed"),
    "SumsNothing": ("--ranks 2", "failed", "the result differs", "2 ranks, in all_reduce of"),
    "NeedsEqualSizes": ("--ranks 2", "failed", "all_gather of torch.float32 with sizes [1, 10]"),
    "OverwritesItsInput": ("--ranks 2", "failed", "wrote to its input", "in reduce_scatter"),
    "AddsToOut": ("--ranks 2", "failed", "the result differs", "in reduce_scatter"),
    "DiffersByRank": ("--ranks 3", "failed", "identical bits"),
    "SumsInHalfPrecision": ("--ranks 3", "failed", "differs", "all_reduce of torch.bfloat16"),
    "SumsIntegersAsFloats": ("--ranks 2", "failed", "differs", "all_reduce of torch.int64"),
    "HasASmallBuffer": ("--ranks 2", "failed", "differs", "with size 1200003"),
    "CannotSendNothing": ("--ranks 2", "failed", "IndexError", "with sizes [0, 7]"),
    "ReusesItsLastResult": ("--ranks 2", "failed", "calls back to back", "the all_to_all of"),
    "UsesGlobalRanks": ("--ranks 3", "failed", "differs", "a subgroup with ranks 1, 2 of 3"),
    "WaitsForNothing": ("--ranks 2", "failed", "differs", "by start_collective on ranks 0, 1"),
    "HoldsOneStartedCall": ("--ranks 2", "failed", "calls back to back"),
    "Hangs": ("--ranks 2 --timeout 4", "failed", "did not finish in 4 s", "in all_to_all of"),
    "AcceptsByRank": ("--ranks 2", "failed", "must answer alike", "which accepts nothing"),
    "NeverOffered": ("--ranks 2", "unchecked", "offered none", "there is no cable"),
    "OnlyForAccelerators": ("--ranks 2", "unchecked", "accepts no tensors on the CPU"),
}
#: The exit status, and what is printed.
COMMANDS = {
    "wrong AssumesRankZero --ranks 3": (1, "FAILED sharder AssumesRankZero", "on a subgroup with"),
    "wrong SuitsNothing --ranks 2": (0, "0 passed, 0 failed, 1 unchecked"),
    "wrong SuitsNothing --ranks 2 --strict": (1, "0 passed, 0 failed, 1 unchecked"),
    "wrong nonsense": (2, "matches 'nonsense'"),
    "checkpoint": (0, "no sharders or transport"),
    "checkpoint --strict": (1, "no sharders or transport"),
    "shm --ranks 1 --strict": (1, "a transport serves two or more ranks"),
    "sharders attention --ranks 2 --strict": (0, "values, gradients, state_dict", "1 passed"),
    "recsys --ranks 2 --strict": (0, "1 passed"),
    "stray --ranks 1": (1, "gives each sample as functools.partial(module"),
}
STRAY = """
class Rows(Sharder):
    name = "rows"
    def shard(self, module): ...
shardplug_sharders = hookimpl(lambda: [Rows])
shardplug_sample_modules = hookimpl(lambda: [torch.nn.Linear(2, 2)])
"""


@pytest.fixture(scope="module")
def sharders(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("sharders"))
    site.install("wrong", None, target="tests.authors.wrong_sharders")
    site.install("stray", STRAY)
    return run(site, ["wrong --ranks 2 --json", *COMMANDS])


@pytest.fixture(scope="module")
def transports(tmp_path_factory):
    """All are installed at once, so each must be checked although another would come first."""
    site = Site(tmp_path_factory.mktemp("transports"))
    for name in TRANSPORTS:
        source = f"from tests.authors.wrong_transports import {name}\nplugin = {name}.plugin()"
        site.install(name, source, target=f"fake_{name}:plugin")
    commands = [f"{name} {options} --json" for name, (options, *_) in TRANSPORTS.items()]
    results = run(site, commands, SHARDPLUG_DISABLE="ops")  # so that the ranks start sooner
    return dict(zip(TRANSPORTS, results.values(), strict=True))


def assert_judged(row, status, *texts):
    report = "\n".join([row["error"] or "", *row["notes"]])
    assert row["status"] == status, report
    assert all(text in report for text in texts), report
    assert row["cases"] > 0 or status != "passed"


@pytest.mark.parametrize("name", SHARDERS)
def test_each_sharder_is_judged_for_the_right_reason(sharders, name):
    status, out, _ = sharders["wrong --ranks 2 --json"]
    report = json.loads(out)
    rows = {row["sharder"]: row for row in report["sharders"]}
    assert (status, report["ops"], rows.keys()) == (1, [], SHARDERS.keys())
    assert_judged(rows[name], *SHARDERS[name])


@pytest.mark.parametrize("name", TRANSPORTS)
def test_each_transport_is_judged_for_the_right_reason(transports, name):
    status, out, _ = transports[name]
    (row,) = json.loads(out)["transports"]
    assert_judged(row, *TRANSPORTS[name][1:])
    assert status == (row["status"] == "failed")


@pytest.mark.parametrize("command", COMMANDS)
def test_exit_statuses(sharders, command):
    (status, out, err), (expected, *texts) = sharders[command], COMMANDS[command]
    assert status == expected, out + err
    assert all(text in out + err for text in texts), out + err
