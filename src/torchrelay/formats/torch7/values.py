"""The path that pickles from 0.1.0 record for these names."""

from torchrelay.formats.t7.values import Function, Key, Object, Storage, TdsCounter, TdsHash, TdsVec

__all__ = ["Function", "Key", "Object", "Storage", "TdsCounter", "TdsHash", "TdsVec"]
