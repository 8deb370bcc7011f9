"""The run directory: claiming it for one job, its lock, and the state that must outlive its checkpoints.
Start at `claim_run_dir` in `files.py`."""
