"""Plans tiny models of many families, and compares each with dense and with its recorded plan.

shardplug run -n 2 -m tests.planner.sweep [FAMILY ...] [--record FILE]
"""

import argparse
import copy
import json
import sys
import warnings
from pathlib import Path

import torch
from tests.planner import families

import shardplug

#: By family, on two ranks: the fullest rank's share, and the collectives and bytes of one step.
RECORDED = json.loads(Path(__file__).with_name("families.json").read_text())


def assert_same_step(model, dense, loss_of):
    """Compare what `loss_of` gives, and all gradients. Returns the collectives that it took."""
    torch.manual_seed(1)
    expected = loss_of(dense)
    expected[0].backward()
    torch.manual_seed(1)
    with shardplug.count_collectives() as count:
        found = loss_of(model)
        found[0].backward()
    for x, y in zip(found, expected, strict=True):
        scale = y.detach().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(shardplug.full_tensor(x), y, rtol=1e-4, atol=1e-4 * scale)
    grads = [x.grad for x in dense.parameters() if x.grad is not None and x.numel()]
    scale = max(x.abs().max().item() for x in grads)
    for (path, x), y in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert (x.grad is None) == (y.grad is None), path
        if y.grad is not None and y.numel():
            atol = 1e-3 * y.grad.abs().max().item() + 1e-6 * scale
            torch.testing.assert_close(shardplug.full_tensor(x.grad), y.grad, rtol=0, atol=atol)
    return count


def share_of(plan, model):
    return max(plan.bytes_per_rank) / sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


def measure(name):
    with warnings.catch_warnings(action="ignore"):  # transformers' own, and those of a fallback
        dense = families.build(name)
        model, batch = copy.deepcopy(dense), families.batch_for(dense)
        plan = shardplug.auto_plan(model)
        shardplug.shard_module(model, plan)

        def loss_of(each):
            output = each(**copy.deepcopy(batch))
            return output.loss, output.logits

        count = assert_same_step(model, dense, loss_of)
    sent = max(shardplug.group_of().exchange(count.bytes))
    return [round(share_of(plan, dense), 3), count.calls, sent]


def assert_no_worse(name, found):
    recorded = RECORDED[name]
    worse = any(new > old for new, old in zip(found, recorded, strict=True))
    assert not worse, f"share, collectives and bytes went from {recorded} to {found}"


def main():
    import transformers

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(RECORDED))
    parser.add_argument("--record", type=Path, help="write the figures here, and compare none")
    args, first = parser.parse_args(), shardplug.group_of().rank == 0
    transformers.logging.set_verbosity_error()
    found, failed = {}, []
    for name in args.names:
        try:
            found[name] = text = measure(name)
            if not args.record:
                assert_no_worse(name, found[name])
        except AssertionError as error:
            failed.append(name)
            text = f"FAILED: {' '.join(str(error).split())}"
        if first:
            print(name, text, flush=True)
    if first:
        print(f"{len(args.names) - len(failed)} passed, and {len(failed)} failed", *failed)
    if first and args.record:
        rows = (f'"{name}": {row}' for name, row in sorted((RECORDED | found).items()))
        args.record.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
