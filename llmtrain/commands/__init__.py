"""One module per command, each with a `main(arguments)` that returns the exit status.
They are grouped by what they work on: `runs/`, `data/` and `models/`. Start at `runs/train.py`."""
