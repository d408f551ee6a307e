"""Finding the weights among all that a checkpoint holds."""
