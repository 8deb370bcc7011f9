"""File access that knows nothing about training: atomic writes and checksums (start at `files.py`),
streaming reads and writes of tensor files, and downloads from the Hugging Face hub."""
