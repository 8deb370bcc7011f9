"""Writing a trained model's weights, configs and tokenizer for other tools. Start with `export` in `writer.py`."""
