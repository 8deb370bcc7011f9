# Every key, with its default and description, is in llmtrain/config/schema.py and in `llmtrain --help`.
# `experiment` and `debug` stay out of this list, or `+experiment=NAME` would be a second value for them.
defaults:
  - model: llama2_tiny
  - data: demo
  - optimizer: adamw
  - scheduler: cosine
  - zero: none
  - _self_
