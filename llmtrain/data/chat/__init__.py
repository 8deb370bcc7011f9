"""Chat templates: from a conversation to the ids that transformers gives for it, and to its loss mask.

Start with `template.py`. `transcript.py` renders a template and finds the answers in the text, `encoding.py` turns that
text into ids, and `builtin.py` has the built-in templates.
"""
