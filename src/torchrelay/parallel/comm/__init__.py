"""How replicas stay in lockstep, and move tensors."""
