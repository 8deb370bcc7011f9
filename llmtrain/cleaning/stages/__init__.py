"""What `clean` does to a document, in this order: `pages`, `quality`, `contamination`, `masking` and `duplicates`."""
