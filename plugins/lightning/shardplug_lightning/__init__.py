"""Trains sharded models with Lightning's Trainer and with Fabric."""
