"""Cutting a batch into shards, and joining their outputs."""
