"""Writing a trained model for other tools: its weights, configs and tokenizer.

Start with `export` in `writer.py`.
"""
