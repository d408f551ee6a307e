"""Held while numba is imported or compiles."""

import os
import threading

lock = threading.Lock()

# A fork waits for it. A child made while another thread imports or compiles would wait for that one's locks for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
