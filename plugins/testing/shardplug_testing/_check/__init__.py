"""The engine of `shardplug check`.

A *sample* is one call of an op on plain tensors (`samples`). A *case* is one way to shard those
tensors (`cases`). `trial` runs a sample's cases on the ranks. `checker` drives all this and shrinks
a failure, which `snippet` writes out as a test.
"""
