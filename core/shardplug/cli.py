"""The `shardplug` command, which the bundled package `shardplug_cli` implements."""

from shardplug_cli import main

__all__ = ["main"]
