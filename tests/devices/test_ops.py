"""A seeded slice of torch's OpInfo database. `python -m tests.opinfo --device sim` runs it all."""

import random

import pytest
from tests.devices.hardware import DEVICE, ENV, MOST
from tests.opinfo import sweep
from tests.opinfo.test_slice import assert_right

# These make tensors of their own, or take some on the host.
ALWAYS = ["index_put", "masked_fill", "nn.functional.embedding", "topk"]
OTHERS = 12 if DEVICE == "sim" else 120


@pytest.mark.parametrize("cpu_backend", [True, False], ids=["gloo", "no_gloo"])
def test_a_slice_equals_dense(cpu_backend):
    """Each kind of group gets half of the entries."""
    with sweep.new_pool(min(2, MOST), DEVICE, ENV, cpu_backend) as pool:
        names = ALWAYS + random.Random(2).sample(sweep.entry_names(pool), OTHERS)
        names = names[cpu_backend::2]
        assert_right([sweep.run_entry([pool], name, samples=1, seed=0) for name in names])
