# A source of the `datasets` library: a hub name, a local copy of such a repository, or what `save_to_disk` wrote.
format: hf
