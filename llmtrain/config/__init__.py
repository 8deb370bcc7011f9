"""The typed configuration, and how Hydra composes it. Nothing here imports torch, so help and errors are instant.

Start with `schema.py`, which defines the keys. `compose.py` turns a command line into a `Job`, `validation.py` checks
it, and `families/` describes the model families.
"""
