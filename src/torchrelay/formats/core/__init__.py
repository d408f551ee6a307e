"""What every reader is made of: storages, lazy tensors, and the tree that holds them."""
