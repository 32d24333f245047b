"""One AdamW step of a fully sharded 8-layer Llama, on a batch of 4 x 64 that the ranks share.

    shardplug run -n 2 benchmarks/fully_sharded.py

Every contender passes `fused=True`. FSDP2 takes a part of the batch, and averages its losses.
"""

import llama
from data_parallel import ALONE, compare

if __name__ == "__main__":
    peers = {llama.FSDP2: llama.with_fsdp2, ALONE: lambda model: model}
    compare(__doc__, "Fully sharded training step", peers, fully_shard=True)
