# @package _global_
# LLaMA2-7B's architecture from scratch on sequences of 128K tokens, with context parallelism: 100B tokens in batches
# of 4M tokens. Add data.path, and data.tokenizer if the data is text.
# The layout is for 64 GPUs of 80 GB, eight to a node. For another cluster, ask `llmtrain plan`.
defaults:
  - override /model: llama2_7b
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /zero: none

model:
  context_length: 131_072
  rope_theta: 1.0e+7  # With the usual 10,000, the slowest rotation would repeat within a sequence.
parallel:
  shard: 8
  context: 8  # One node shares a sequence.
data:
  seq_len: 131_072
train:
  tokens: 100_000_000_000
  global_batch_size: 32
  micro_batch_size: 1
  gradient_checkpointing: 2  # Every second block.
  precision: bf16
  grad_clip: 1.0
optimizer:
  lr: 3.0e-4
  betas: [0.9, 0.95]
  eps: 1.0e-5
  weight_decay: 0.1
scheduler:
  warmup_steps: 500
  min_lr: 3.0e-5
eval:
  every: 1000
  max_tokens: 4_194_304
checkpoint:
  every: 2000
