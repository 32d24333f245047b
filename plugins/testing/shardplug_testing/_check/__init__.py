"""What `shardplug check` does: find calls of each op, run them on ranks, and shrink a failure."""
