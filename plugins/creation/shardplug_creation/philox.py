"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (Random123).

It maps a 128-bit counter and a 64-bit key to 128 random bits, and has no other state. So any part
of a stream can be computed without the values before it.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_ROUNDS, _LOW = 10, 0xFFFFFFFF

# `_in_torch_ops` for one 64-bit word. Those ops take a hundred passes over memory, and this one.
CUDA_SOURCE = f"""
template <typename T> T shardplug_philox(T word, T row, T key0, T key1) {{
    typedef unsigned long long wide;
    unsigned a = wide(word) / 2, b = wide(word) >> 33, c = row, d = wide(row) >> 32;
    unsigned k0 = key0, k1 = key1;
    for (int step = 0; step != {_ROUNDS}; step++) {{
        wide p = {_MULTIPLIERS[0]}ULL * a, q = {_MULTIPLIERS[1]}ULL * c;
        a = unsigned(q >> 32) ^ b ^ k0;
        c = unsigned(p >> 32) ^ d ^ k1;
        b = unsigned(q);
        d = unsigned(p);
        k0 += {_KEY_STEPS[0]}U;
        k1 += {_KEY_STEPS[1]}U;
    }}
    return T(word & 1 ? wide(d) << 32 | c : wide(b) << 32 | a);
}}
"""


def words(key: Tensor, rows: Tensor, start: int, stop: int) -> Tensor:
    """Random int64 words: those numbered `start:stop` of each row's stream, on a new last dim.

    `key` has two 32-bit numbers. Words 2n and 2n + 1 of a row come from the counter (n, row).
    """
    rows = rows.unsqueeze(-1)
    if key.is_cuda:
        return _cuda_kernel()(torch.arange(start, stop, device=key.device), rows, *key.unbind())
    pairs = torch.arange(start // 2, (stop + 1) // 2, device=key.device)
    return _in_torch_ops(key, pairs, rows).flatten(-2).narrow(-1, start % 2, stop - start)


@functools.cache
def _cuda_kernel() -> Callable[..., Tensor]:
    return torch.cuda.jiterator._create_jit_fn(CUDA_SOURCE)  # it is compiled at its first call


def _in_torch_ops(key: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The two words for each counter, whose 64-bit halves are `low` and `high`, broadcast.

    Torch has no 32-bit product with a 64-bit result, so all work is in int64, whose products wrap
    around. Only the low 32 bits of `b`, `d` and the keys count.
    """
    a, b, c, d = low & _LOW, low >> 32, high & _LOW, high >> 32
    steps = torch.arange(_ROUNDS, device=key.device)
    keys = [(steps * step + own).unbind() for own, step in zip(key, _KEY_STEPS, strict=True)]
    for k0, k1 in zip(*keys, strict=True):
        p, q = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = ((q >> 32) ^ b ^ k0) & _LOW, q, ((p >> 32) ^ d ^ k1) & _LOW, p
    return torch.stack([b << 32 | a, d << 32 | c], -1)
