"""The paths that modules pickled with 0.1.0 record."""
