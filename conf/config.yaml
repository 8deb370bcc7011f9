# Every key, with its default and description, is in llmtrain/config/schema.py and in `llmtrain --help`.
# `experiment` and `debug` stay out of this list, or `+experiment=NAME` would be a second value for them.
defaults:
  - model: llama2_tiny
  - data: demo
  - optimizer: adamw
  - scheduler: cosine
  - zero: none
  - _self_
  # Hydra runs no job here, and loading these would take a third of the time that composing does.
  - override hydra/output: null
  - override hydra/launcher: null
  - override hydra/sweeper: null
  - override hydra/help: null
  - override hydra/hydra_help: null
  - override hydra/hydra_logging: null
  - override hydra/job_logging: null
  - override hydra/env: null
