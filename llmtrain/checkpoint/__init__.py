"""Checkpoints on disk. This package sees a model's state as named tensors, never as an engine."""
