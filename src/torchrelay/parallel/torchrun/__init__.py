"""Replicas under a launcher: the ranks of a `torch.distributed` job."""
