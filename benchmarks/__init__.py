"""Each benchmark is a module with a `rows()` generator. `python -m benchmarks [NAME ...]` runs them."""
