"""The logic of the commands that examine a run rather than train it: `check`, `plan`, `inspect` and `trace`.
Each module stands alone, and is named after its command."""
