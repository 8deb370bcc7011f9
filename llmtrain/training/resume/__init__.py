"""Resuming: `history.py` finds the checkpoint to resume from, and `changes.py` checks what has changed since."""
