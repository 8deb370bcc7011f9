# Every key, with its default and description, is in docs/configuration.md and in `llmtrain --help`.
# `experiment` and `debug` are not in this list, because Hydra would then reject `+experiment=NAME` as a duplicate.
defaults:
  - model: llama2_tiny
  - data: demo
  - optimizer: adamw
  - scheduler: cosine
  - zero: none
  - _self_
  # Hydra only composes the config, so these are unused. Loading them would take a third of the composition time.
  - override hydra/output: null
  - override hydra/launcher: null
  - override hydra/sweeper: null
  - override hydra/help: null
  - override hydra/hydra_help: null
  - override hydra/hydra_logging: null
  - override hydra/job_logging: null
  - override hydra/env: null
