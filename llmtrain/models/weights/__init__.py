"""Weights on disk, in published formats or as peft adapters. Start with `Weights` in `base.py`."""
