"""What the user sees of a run: its metrics and events, the progress display, trackers and the report."""
