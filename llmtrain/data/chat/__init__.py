"""Chat templates: from a conversation to the ids that transformers gives for it, and to its loss mask.

Start with `template.py`. `jinja.py` renders a template, `builtin.py` has the built-in ones, `transcript.py` finds the
answers in the rendered text, and `encoding.py` turns that text into ids.
"""
