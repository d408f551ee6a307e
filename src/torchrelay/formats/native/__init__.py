"""Our own checkpoints: safetensors files whose metadata describes the items. See docs/checkpoint-format.md."""

from torchrelay.formats.native.reader import Checkpoint, matches, read

__all__ = ["Checkpoint", "matches", "read"]
