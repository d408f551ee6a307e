"""Where a release goes, and in which form."""
