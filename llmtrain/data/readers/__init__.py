"""Readers that turn JSON, CSV, plain text, Parquet and Arrow files into records.

Start with `chunks.py`, which picks the reader for a file. `documents.py` finds the text or the token ids in a record.
"""
