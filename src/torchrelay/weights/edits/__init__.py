"""Steps from one set of lazy weights to another."""
