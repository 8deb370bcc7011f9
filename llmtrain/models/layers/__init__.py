"""The layers that the families share: attention, linear layers and the output head. Start with `head.py`."""
