"""PyTorch code that several packages share."""
