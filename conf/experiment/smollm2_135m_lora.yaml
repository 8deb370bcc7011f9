# @package _global_
# LoRA on SmolLM2-135M, which takes minutes on a laptop's CPU. Add data.path, such as examples/radio.jsonl.
defaults:
  - override /data: sft
  - override /scheduler: cosine

model:
  init_from: HuggingFaceTB/SmolLM2-135M
lora:
  rank: 8
data:
  seq_len: 128
  template: plain
train:
  epochs: 4
  global_batch_size: 2
optimizer:
  lr: 1.0e-3
  weight_decay: 0.0
scheduler:
  warmup_ratio: 0.1
