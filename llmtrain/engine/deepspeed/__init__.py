"""The DeepSpeed engine, with ZeRO stages 0 to 3. Start with `backend.py`, then `engine.py`.

`settings.py` builds DeepSpeed's config, and `internals.py` holds every use of its private names.
"""
