# A Hugging Face dataset: a hub name, a local copy of a dataset repository, or a folder written by `save_to_disk`.
format: hf
