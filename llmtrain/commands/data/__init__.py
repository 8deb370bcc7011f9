"""The commands that work on data ahead of training.

Start with `prepare.py`, which parses the arguments and calls `llmtrain.data.prepare`.
"""
