"""Finding plugins, validating them, and the tables of what they offer."""
