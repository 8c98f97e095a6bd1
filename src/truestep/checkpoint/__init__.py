"""Capturing and restoring a run, and keeping its files safe."""
