"""Tokenises records into binidx, both for `llmtrain prepare` (`preparation.py`) and for training (`cache.py`).

Start with `converter.py`. It runs an encoder (`encoders.py`) in `workers.py`, and resumes with `partial.py`.
"""
