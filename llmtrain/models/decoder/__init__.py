"""The transformer decoder, which runs LLaMA and its relatives, dense or with experts. Start with `model.py`.

`block.py`, `experts.py` and `rope.py` are its layers. `llama.py` reads and writes published folders, and `settings.py`
their `config.json`. A new option is a key of `DecoderConfig`, with its place in config/families/architectures.py.
"""
