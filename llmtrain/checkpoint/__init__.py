"""Checkpoints on disk. This package sees the training state as named tensors, and knows nothing about engines.

Start with `layout.py` for the files and `state.py` for their contents, then `save.py` and `load.py`.
"""
