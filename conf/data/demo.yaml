# The embedded corpus, or whatever data.path names.
format: auto
