"""Logged values: stamped with their boundary, and reduced late."""
