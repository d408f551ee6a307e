"""Runs a module whose weights FSDP2 has sharded, with the bits of the unsharded module."""
