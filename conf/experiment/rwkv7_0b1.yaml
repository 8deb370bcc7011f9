# @package _global_
# RWKV-7 0.1B for one epoch of your data, with its authors' optimizer settings for a corpus of MiniPile's size.
# Add data.path, which can be text, or binidx data that was tokenised with the World vocabulary.
defaults:
  - override /model: rwkv7_0b1
  - override /scheduler: cosine
  - override /zero: stage2

data:
  tokenizer: rwkv_world
  seq_len: 512
train:
  epochs: 1
  global_batch_size: 16
  precision: bf16
optimizer:
  lr: 6.0e-4
  betas: [0.9, 0.99]
  eps: 1.0e-18
  weight_decay: 0.001
scheduler:
  warmup_steps: 10
  warmup_start_lr: 6.0e-6
  min_lr: 6.0e-5
eval:
  every: 2000
checkpoint:
  every: 25_000
