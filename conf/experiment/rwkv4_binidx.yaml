# @package _global_
# A small RWKV-4 on binidx data. Add data.path; the vocabulary comes from the data, so no tokenizer is needed.
defaults:
  - override /model: rwkv4_small
  - override /data: binidx
  - override /scheduler: exponential
  - override /zero: stage2

data:
  seq_len: 512
train:
  steps: 2_500_000
  global_batch_size: 1
  precision: bf16
optimizer:
  lr: 8.0e-4
  betas: [0.9, 0.99]
  eps: 1.0e-8
  weight_decay: 0.0
scheduler:
  warmup_steps: 0
  min_lr: 1.0e-5
eval:
  every: 25_000
checkpoint:
  every: 25_000
