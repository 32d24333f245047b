"""Where the shards are: frozen metadata, specs and layouts. Nothing here communicates."""
