"""This process and its machine: hardware, CPU tuning, resource limits, signals and logging.
Start at `rank_info.py`, which reads from the launcher's environment which rank this process is."""
