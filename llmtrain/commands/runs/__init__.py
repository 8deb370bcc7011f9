"""The commands that start or examine a training run, one per module.
Start at `train.py`. The logic of `check`, `plan`, `inspect` and `trace` is in `tools/`."""
