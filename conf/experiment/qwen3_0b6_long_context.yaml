# @package _global_
# Extends Qwen3-0.6B from 32K to 128K tokens with YaRN. Add data.path, with mostly long documents.
# The layout is for 8 GPUs of 80 GB. For another cluster, ask `llmtrain plan`.
defaults:
  - override /model: qwen3_0b6
  - override /scheduler: cosine

model:
  init_from: Qwen/Qwen3-0.6B-Base
  rope_scaling: yarn
  rope_factor: 4
  rope_original_length: 32_768
parallel:
  context: 8
data:
  seq_len: 131_072
  mask_documents: true  # Attention across unrelated documents teaches nothing about distance, and costs the most.
train:
  tokens: 2_000_000_000
  global_batch_size: 16
  micro_batch_size: 1
  precision: bf16
optimizer:
  lr: 3.0e-5
scheduler:
  warmup_ratio: 0.05
eval:
  max_tokens: 2_097_152
