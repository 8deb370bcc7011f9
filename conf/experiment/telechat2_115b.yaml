# @package _global_
# TeleChat2-115B from scratch, with the length, batch size in tokens and optimizer of LLaMA2-70B.
# Add data.path, and data.tokenizer if the data is text.
# The layout is for 512 GPUs of 80 GB, eight to a node. For another cluster, ask `llmtrain plan`.
defaults:
  - override /model: telechat2_115b
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /zero: none

parallel:
  shard: 512
data:
  seq_len: 8192
train:
  tokens: 2_000_000_000_000
  global_batch_size: 512
  micro_batch_size: 1
  gradient_checkpointing: true
  precision: bf16
  grad_clip: 1.0
optimizer:
  lr: 1.5e-4
  betas: [0.9, 0.95]
  eps: 1.0e-5
  weight_decay: 0.1
scheduler:
  warmup_steps: 2000
  min_lr: 1.5e-5
eval:
  every: 1000
  max_tokens: 4_194_304
checkpoint:
  every: 10_000
