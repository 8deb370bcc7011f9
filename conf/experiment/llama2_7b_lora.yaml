# @package _global_
# LoRA on LLaMA2-7B, sized for a 24 GB GPU. Add data.path.
# The weights are gated, so set HF_TOKEN, or set model.init_from to a local folder.
defaults:
  - override /model: llama2_7b
  - override /data: sft
  - override /scheduler: cosine

model:
  init_from: meta-llama/Llama-2-7b-hf
lora:
  rank: 16
data:
  seq_len: 4096
train:
  epochs: 1
  global_batch_size: 8
  micro_batch_size: 1
  gradient_checkpointing: true
optimizer:
  lr: 2.0e-4
  weight_decay: 0.0
scheduler:
  warmup_ratio: 0.03
checkpoint:
  every: 100
