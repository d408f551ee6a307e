"""Checkpoints that are spread over several files."""
