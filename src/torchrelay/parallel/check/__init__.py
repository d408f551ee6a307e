"""Finds out whether a call that is cut into shards has one device's results. `compare.py` says how."""
