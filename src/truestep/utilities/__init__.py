"""Helpers that Lightning programs import."""
