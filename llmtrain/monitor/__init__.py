"""What the user sees of a run: `metrics.jsonl` and the progress display."""
