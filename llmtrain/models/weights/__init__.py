"""Weights on disk: reading and writing published formats, and merging peft adapters.

Start with `Weights` in `base.py`, then `PublishedFormat` in `published.py`.
"""
