"""The commands `plan` and `generate`: their options. The work is imported when one runs."""

import argparse
import json
import logging
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardplug_transformers import _files

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DEVICES = ("cpu", "cuda")
_AXES = ("data", "context", "tensor")
_SWITCHES = ("fully_shard", "sequence_parallel", "expert_parallel")
_FOR_TRAINING = ("activation_checkpointing", "autocast")


def add_commands(commands: Any) -> None:
    plan = commands.add_parser(
        "plan",
        description="Show how a model would be split, or its peak memory. No weights are loaded.",
    )
    generate = commands.add_parser("generate", description="Stream text from a split model.")
    for parser in (plan, generate):
        parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
        parser.add_argument(
            "-n", dest="ranks", type=_count, required=True, metavar="N", help="the number of ranks"
        )
        parser.add_argument(
            "--memory-per-rank",
            "--memory",
            type=_sizes,
            metavar="SIZE",
            help="the most that a rank may hold in weights: 24GB for all, or 24GB,16GB for each",
        )
        parser.add_argument(
            "--quantize", metavar="SCHEME", help="int8 or int4, which need shardplug-quant"
        )
        parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    plan.add_argument("--dtype", choices=_DTYPES, default="auto", help="default: the model's own")
    plan.add_argument("--json", action="store_true", help="print JSON")
    plan.set_defaults(command=_plan)
    add = plan.add_argument_group(
        "peak memory",
        "With --batch and --length, predict each rank's peak. --memory-per-rank then limits that, "
        "and the arguments of parallelize that are not given are chosen to fit and to send least.",
    ).add_argument
    add("--batch", type=_count, metavar="B", help="the sequences in a batch, over all ranks")
    add("--length", type=_count, metavar="L", help="the tokens in each sequence")
    add("--train", action="store_true", help="a step with AdamW, instead of inference")
    add("--activation-checkpointing", action="store_true", help="train with a checkpoint per layer")
    add("--autocast", choices=_DTYPES[2:], help="train under autocast, with weights in --dtype")
    add("--device", choices=_DEVICES, help="default: cpu, which adds the memory that malloc keeps")
    for name in _AXES:
        add(f"--{name}", type=_count, metavar="N", help="as for parallelize")
    for name in _SWITCHES:
        add(_flag(name), action=argparse.BooleanOptionalAction, help="as for parallelize")

    add = generate.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the message, or the text to continue")
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add("--raw", action="store_true", help="do not use the chat template")
    add("--max-new-tokens", type=_count, default=128, metavar="N", help="default: 128")
    add("--temperature", type=_temperature, default=0.0, help="sample; default: 0, which is greedy")
    add("--seed", type=_seed, help="for sampling")
    add("--beams", type=_count, default=1, metavar="N", help="beam search, which prints at the end")
    add("--dtype", choices=_DTYPES, help="default: float32 on the CPU, else the model's own")
    add("--device", choices=_DEVICES, help="default: cuda if each rank can have a GPU")
    add("--compile", action="store_true", help="decode faster, after a wait for the compiler")
    generate.set_defaults(command=_generate)


def quieten_hub() -> None:
    """The hub's client logs every retry, and the commands say what went wrong in one line."""
    import huggingface_hub

    huggingface_hub.logging.set_verbosity(logging.ERROR)


def _fail(command: str, problem: object) -> int:
    print(f"shardplug {command}: {' '.join(str(problem).split())}", file=sys.stderr)
    return 1


def _as_json(options: argparse.Namespace) -> str:
    return json.dumps({key: x for key, x in vars(options).items() if key != "command"})


def _plan_in_a_new_process(options: argparse.Namespace) -> int:
    code = (
        f"import argparse, json, sys; from {__name__} import _plan; "
        "sys.exit(_plan(argparse.Namespace(**json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, _as_json(options)]
    done = subprocess.run(command, capture_output=True, text=True)
    sys.stdout.write(done.stdout)
    sys.stderr.write(done.stderr)
    return done.returncode


def _plan(options: argparse.Namespace) -> int:
    distributed = sys.modules.get("torch.distributed")
    if options.batch and distributed and distributed.is_initialized():
        return _plan_in_a_new_process(options)  # a prediction plays a rank of another job
    quieten_hub()
    try:
        _check_sizes(options)
        _check_workload(options)
        files = _files.ModelFiles(options.model, options.revision).base()
        _files.read_settings(files.config())  # fails before slow imports
        from shardplug_transformers._report import as_text, report

        found = report(options, files)
    except (OSError, ValueError, RuntimeError) as error:
        if options.json:
            print(json.dumps({"error": str(error), **getattr(error, "figures", {})}))
        return _fail("plan", error)
    print(json.dumps(found) if options.json else as_text(found))
    return 0


def _generate(options: argparse.Namespace) -> int:
    from shardplug.cli import main

    quieten_hub()
    try:
        _check_sizes(options)
        files = _files.ModelFiles(options.model, options.revision)
        base = files.base()
        named = _files.read_settings(base.config()).get("transformers_weights")
        base.weights(base.main_weights(named))  # one download, with one bar
    except (OSError, ValueError) as error:
        return _fail("generate", error)
    options.revision = files.commit  # the branch may have moved by the time the ranks look
    with tempfile.TemporaryDirectory(prefix="shardplug-generate-") as folder:
        job = Path(folder, "job.json")
        job.write_text(_as_json(options))
        module = "shardplug_transformers._generate"
        status = main(["run", "-n", str(options.ranks), "-m", module, str(job)])
        problem = job.with_name("problem")
        return _fail("generate", problem.read_text()) if problem.exists() else status


def _check_sizes(options: argparse.Namespace) -> None:
    if isinstance(sizes := options.memory_per_rank, list) and len(sizes) != options.ranks:
        raise ValueError(
            f"--memory-per-rank has {len(sizes)} sizes, but -n is {options.ranks}. Give one size "
            "for all ranks, or one for each"
        )


def _check_workload(options: argparse.Namespace) -> None:
    training = [name for name in _FOR_TRAINING if getattr(options, name)]
    if training and not options.train:
        raise ValueError(f"{_flag(training[0])} is for a training step, so it needs --train")
    names = "batch", "length", "device", *_AXES, *_SWITCHES
    given = [name for name in names if getattr(options, name) is not None]
    given += ["train"] * options.train
    if given and (missing := [_flag(name) for name in ("batch", "length") if name not in given]):
        raise ValueError(
            f"{_flag(given[0])} is for predicting the peak memory, which also needs "
            + " and ".join(missing)
        )
    if options.train and options.quantize is not None:
        raise ValueError("--train steps every weight, and quantized weights cannot be trained")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2**63, not {text!r}")
    return int(text)


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number, 0 or more, not {text!r}")


def _sizes(text: str) -> int | list[int]:
    parts = [each.strip() for each in text.split(",")]
    sizes = list(map(_size, parts))
    if len({each[-1].isdecimal() for each in parts}) > 1:  # as in 24,16GB or 1,500MB
        raise argparse.ArgumentTypeError(
            f"a comma separates the ranks' sizes, so each needs a unit, as in 24GB,16GB: {text!r}"
        )
    return sizes if len(sizes) > 1 else sizes[0]


def _size(text: str) -> int:
    if found := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.lower()):
        power = " kmgt".index(found[2] or " ")
        if size := int(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return size
    raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 500MiB, not {text!r}")
