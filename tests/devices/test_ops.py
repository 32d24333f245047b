"""A seeded slice of torch's OpInfo database. `python -m tests.opinfo --device sim` runs it all."""

import random

from tests.devices.hardware import DEVICE, ENV, MOST
from tests.opinfo import sweep
from tests.opinfo.test_slice import assert_right

# These make tensors of their own, or take some on the host.
ALWAYS = ["index_put", "masked_fill", "nn.functional.embedding", "topk"]
OTHERS = 12 if DEVICE == "sim" else 120


def test_a_slice_equals_dense():
    with sweep.new_pool(min(2, MOST), DEVICE, ENV) as pool:
        names = ALWAYS + random.Random(2).sample(sweep.entry_names(pool), OTHERS)
        assert_right([sweep.run_entry([pool], name, samples=1, seed=0) for name in names])
