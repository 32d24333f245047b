"""Serves transformers' `Trainer`. Only `stock` can be imported without transformers."""
