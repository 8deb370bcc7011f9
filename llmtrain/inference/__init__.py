"""Using a trained model: loading it from any source, and generating text."""
