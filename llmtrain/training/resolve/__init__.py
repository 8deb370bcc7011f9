"""Turns the config that the user typed into one with nothing left to decide, and checks it before any allocation.

Start with `resolve` in `run.py`. It calls `model.py` for the architecture and the tokenizer, and `auto.py` for the
precision, the micro-batch size and the other settings that depend on the devices.
"""
