# @package _global_
# TeleChat-7B's published LoRA job. Add data.path.
defaults:
  - override /model: telechat_7b
  - override /data: sft
  - override /scheduler: cosine
  - override /zero: stage3

run:
  seed: 42
model:
  init_from: Tele-AI/telechat-7B
lora:
  rank: 8
  targets: [self_attention.]
data:
  seq_len: 4096
  loss_mask: true
train:
  epochs: 1
  global_batch_size: 4
  micro_batch_size: 1
  precision: fp16
  gradient_checkpointing: true
optimizer:
  lr: 3.0e-5
  betas: [0.9, 0.95]
  weight_decay: 1.0e-4
scheduler:
  warmup_ratio: 0.1
checkpoint:
  every: 10
