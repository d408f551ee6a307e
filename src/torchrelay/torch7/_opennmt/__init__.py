"""Translation with the checkpoints of OpenNMT for Lua."""
