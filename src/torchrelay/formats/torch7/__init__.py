"""The path that Lua objects pickled with 0.1.0 record."""
