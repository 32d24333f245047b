"""The two tensor classes, and how torch calls on them reach an implementation."""
