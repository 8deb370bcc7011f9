"""From files to batches: readers, tokenizers, the held-out split and the order of samples."""
