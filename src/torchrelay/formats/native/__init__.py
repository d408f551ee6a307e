"""Our own checkpoints: safetensors files whose metadata describes the saved items. See docs/checkpoints.md."""

from torchrelay.formats.native.reader import Checkpoint, matches, read

__all__ = ["Checkpoint", "matches", "read"]
