"""Compares a program's sharded calls with the dense ops. See docs/verifying.md."""

from shardplug_debug._verify.verifier import verify

__all__ = ["verify"]
