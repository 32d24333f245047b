"""Spot checks: a few small comparisons that show when the ranks have drifted apart.

Plain tensors must be the same on every rank, and all ranks must take the same steps. Samplers,
seeds and caught errors break that rule without any code that mentions a rank.
"""
