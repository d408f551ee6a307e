"""What has changed in a module, and keeping one shard's changes from the next."""
