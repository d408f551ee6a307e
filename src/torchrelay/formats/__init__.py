"""Bytes to a tree of lazy tensors, and back: one module a format. Nothing here imports torch or runs a file's code."""
