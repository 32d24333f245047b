"""Plans, and applying them to modules."""
