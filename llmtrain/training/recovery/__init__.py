"""Noticing that a run has diverged (`divergence.py`) or hangs (`watchdog.py`), and rolling back (`rollback.py`)."""
