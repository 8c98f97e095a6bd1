"""Searching for a learning rate or a batch size."""
