"""Whether a run fits its machines: `memory.py` for the devices, and `disk.py` for the checkpoints.

Every run checks these estimates before it allocates anything, and `advice.py` says what to change if it does not fit.
For `llmtrain plan`, `ranking.py` orders the layouts by the time from `speed.py`, and `simulation.py` measures one.
"""
