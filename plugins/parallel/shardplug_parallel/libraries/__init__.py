"""Keeps other libraries from taking the ranks' copies of a value for parts of it.

They expect each rank to have a batch of its own, as under DistributedDataParallel. But ranks that
share a model all have the whole batch. Nothing here imports one of those libraries.
"""

import shardplug
from shardplug_parallel.libraries import accelerator, metrics

shardplug.when_imported("accelerate.accelerator", accelerator.adapt)
shardplug.when_imported("torchmetrics.metric", metrics.adapt)
