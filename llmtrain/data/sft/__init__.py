"""Reads fine-tuning records (messages, ShareGPT, Alpaca, prompt and answer) as conversations.

Start with `conversations.py`. `turns.py` reads one turn, and `fields.py` decides which fields may be ignored.
"""
