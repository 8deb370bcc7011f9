"""Converts tokenizers to the `tokenizers` library and to the files that transformers loads, keeping their ids.

Start with `fast.py`, which uses `from_bytes.py` and `from_sentencepiece.py`. `export.py` writes and checks an export.
"""
