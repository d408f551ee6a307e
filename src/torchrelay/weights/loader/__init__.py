"""How `from_pretrained` reads a folder: transformers names many tensors one way in files, and another in memory.

`pairing` settles the plain cases from the names alone. `asking` has the installed transformers settle the others.
"""
