"""Precision and checkpoint plugins."""
