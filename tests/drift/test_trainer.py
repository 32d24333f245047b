"""Transformers' stock Trainer gives each rank a batch of its own, so it refuses a split model."""

import subprocess
import sys

SCRIPT = """
import sys, torch, transformers, shardplug

config = transformers.ViTConfig(
    hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=6, image_size=4,
    patch_size=2,
)
model = transformers.ViTForImageClassification(config)
shardplug.shard_module(model, shardplug.auto_plan(model))
assert "transformers.trainer" not in sys.modules  # so the guard has to wait for its import
images = [{"pixel_values": torch.randn(3, 4, 4)} for _ in range(8)]
arguments = transformers.TrainingArguments(sys.argv[1], use_cpu=True, per_device_eval_batch_size=2)
print("predicted", transformers.Trainer(model, arguments).predict(images))
"""


def test_predict_raises_and_says_what_to_do(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    run = [sys.executable, "-m", "shardplug", "run", "-n", "2", script, tmp_path]
    done = subprocess.run(run, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "predicted" not in done.stdout
    assert "RuntimeError: Trainer cannot run a sharded model" in done.stderr
    assert "Use shardplug_transformers.Trainer" in done.stderr
