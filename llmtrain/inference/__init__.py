"""Opening a trained model, generating text and scoring a dataset. Start with `open_pretrained` in `pretrained.py`."""
