"""The typed configuration, and how Hydra composes it. Nothing here imports torch, so help and errors come at once.

Start with `schema.py`, which lists every key. `compose.py` turns a command line into a `Job`, `validation.py` checks
it, and `families/` describes the model families.
"""
