"""Predicts each rank's peak memory, by running the real code with no values and no other ranks."""
