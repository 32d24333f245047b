"""Collectives on plain tensors, below autograd."""
