"""The transformer decoder. Start with `model.py`; the other modules are the published formats of its families."""
