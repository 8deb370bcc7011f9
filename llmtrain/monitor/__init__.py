"""What the user sees of a run: its metrics and events, the progress display, trackers and the HTML report.
Start at `monitor.py`, which sends each step's metrics to the others."""
