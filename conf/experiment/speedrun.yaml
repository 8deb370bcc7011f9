# @package _global_
# The recipe that reaches a given loss in the fewest tokens. It exports as Qwen3. Set model.hidden_size,
# model.num_layers and train.tokens, and the rest follows. docs/speedrun.md has the ablations behind each setting.
defaults:
  - override /model: qwen3_tiny
  - override /optimizer: muon
  - override /scheduler: linear

model:
  num_kv_heads: 2
  mup_base_width: 128
  init_std: 0.044
  embedding_init_std: 1.0
train:
  tokens: 614_400
  global_batch_size: ${batch_size_for:${train.tokens},${data.seq_len}}
  batch_ramp:
    - ["${half:${train.global_batch_size}}", 0.4]
optimizer:
  lr: 1.6e-2
  embedding_lr_factor: 8
  momentum: 0.9
  betas: [0.8, 0.95]
  weight_decay: 0.01
scheduler:
  warmup_ratio: 0.01
