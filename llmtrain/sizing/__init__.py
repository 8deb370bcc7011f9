"""Whether a run fits its machines: `memory.py` for the devices, and `disk.py` for the checkpoints.

`llmtrain plan` prints these estimates, and every run checks them before it allocates anything.
"""
