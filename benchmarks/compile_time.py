"""How long SmolLM2 takes from `compile_module` to its first compiled tokens, in a new job.

    python benchmarks/compile_time.py

A cold start has nothing of inductor's on disk, not even its precompiled headers.
"""

import os
import subprocess
import sys
import tempfile

import harness

JOB = """
import torch, harness, shardplug, shardplug_transformers

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = shardplug_transformers.from_pretrained(name, dtype="float32", progress=False)
ids = torch.arange(3, 35)[None]
options = {"attention_mask": ids > 0, "max_new_tokens": 3, "cache_implementation": "static"}
time = harness.seconds(lambda: shardplug.compile_module(model).generate(ids, **options))
if shardplug.group_of().rank == 0:
    print(time)
"""


def start(folder: str) -> float:
    """Inductor keeps its files in the temporary folder."""
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    environment = os.environ | {"TMPDIR": folder, "PYTHONPATH": path}
    environment["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
    with open(script := os.path.join(folder, "job.py"), "w") as file:
        file.write(JOB)
    command = [sys.executable, "-m", "shardplug", "run", "-n", "2", script]
    return float(subprocess.check_output(command, env=environment).split()[-1])


def main() -> None:
    args = harness.options(__doc__, rounds=2).parse_args()
    samples: dict[str, list[float]] = {"warm": [], "cold": []}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            for name in ("cold", "warm"):
                samples[name].append(start(folder))
    harness.report([harness.Result("Compiling SmolLM2 for `generate`", "s", samples)], args.json)


if __name__ == "__main__":
    main()
