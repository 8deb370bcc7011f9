"""The `hf` family, which runs any causal language model of transformers. Start with `model.py`."""
