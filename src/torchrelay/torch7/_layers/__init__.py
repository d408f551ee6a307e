"""PyTorch modules for the Torch7 layers that no stock module matches. Dimensions and positions count from 0.

`convert` copies these definitions into the `model.py` that it writes. So they use only the imports of that file and
each other, and every argument of a constructor is kept as an attribute of the same name.
"""
