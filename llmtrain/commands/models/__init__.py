"""The commands that use a trained model, one module each. `generate.py` is the simplest."""
