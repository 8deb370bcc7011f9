"""Finds the files that `data.path` and `data.val_path` name: local files, hub datasets or the embedded corpus.

Start with `corpus_files.py`, which calls `paths.py` for each entry.
"""
