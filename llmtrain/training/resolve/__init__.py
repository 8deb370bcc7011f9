"""Turns the user's config into one with every default and `auto` decided, and checks it before any allocation.

Start with `resolve` in `run.py`. It calls `model.py` for the architecture and the tokenizer, and `auto.py` for the
precision, the micro-batch size and the other settings that depend on the devices.
"""
