"""Choosing, casting, releasing, inspecting and comparing weights. Nothing here imports torch."""
