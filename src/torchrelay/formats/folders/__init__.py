"""Checkpoints that are spread over several files."""

from torchrelay.formats.folders.locate import read_folder, read_member

__all__ = ["read_folder", "read_member"]
