# @package _global_
# TeleChat-7B from scratch, for one epoch of your data, with the batch size and optimizer of LLaMA2-7B.
# Add data.path, and data.tokenizer if the data is text.
defaults:
  - override /model: telechat_7b
  - override /scheduler: cosine
  - override /zero: stage2

data:
  seq_len: 4096
train:
  epochs: 1
  global_batch_size: 1024
  precision: bf16
optimizer:
  lr: 3.0e-4
  betas: [0.9, 0.95]
  eps: 1.0e-5
  weight_decay: 0.1
scheduler:
  warmup_steps: 2000
  min_lr: 3.0e-5
eval:
  every: 1000
  max_tokens: 4_194_304
checkpoint:
  every: 10_000
