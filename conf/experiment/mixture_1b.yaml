# @package _global_
# A small mixture of experts that exports as Qwen3-MoE: with a vocabulary of 32,000, it has 1.3B parameters, of which
# 0.25B are active. Add data.path, and data.tokenizer if the data is text.
defaults:
  - override /model: qwen3_moe_tiny
  - override /optimizer: adamw
  - override /scheduler: wsd

model:
  hidden_size: 1024
  num_layers: 12
  num_heads: 16
  num_kv_heads: 4
  num_experts: 64
  experts_per_token: 8
  expert_size: 512
data:
  seq_len: 4096
train:
  tokens: 20_000_000_000
  global_batch_size: 128
  precision: bf16
optimizer:
  lr: 1.0e-3
scheduler:
  warmup_steps: 1000
  decay_ratio: 0.2
eval:
  every: 1000
  max_tokens: 2_097_152
