"""Replicas without a launcher: worker processes that the caller commands."""
