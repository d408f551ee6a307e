"""Other libraries' training loops, on any number of devices. Each module imports its own library, and this one none."""
