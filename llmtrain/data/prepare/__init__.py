"""Tokenises records into binidx, both for `llmtrain prepare` (`preparation.py`) and for training (`cache.py`).

Start with `converter.py`. It runs the `encoders.py` in `workers.py`, and `partial.py` lets it resume.
"""
