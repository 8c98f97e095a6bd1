"""Iterating over loaders, and carrying on from where they were."""
