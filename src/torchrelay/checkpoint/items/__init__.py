"""How each kind of item is saved and restored."""
