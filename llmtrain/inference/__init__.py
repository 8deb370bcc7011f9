"""Using a trained model: opening it from any source, generating text and scoring a dataset.

Start with `open_pretrained` in `pretrained.py`.
"""
