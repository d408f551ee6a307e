"""The three layouts that `torch.save` has written, and the pickles inside them."""
