# @package _global_
# Continued pretraining of SmolLM2-135M, with replay. Add data.path=[NEW,OLD], where OLD resembles what the base was
# trained on. For a new language, also add the data.tokenizer that `llmtrain tokenizer --extend` wrote.
defaults:
  - override /scheduler: wsd

model:
  init_from: HuggingFaceTB/SmolLM2-135M
data:
  weights: ${replaying_last:${data.path},0.25}  # Replay keeps the model from forgetting the old data.
  seq_len: 2048
train:
  tokens: 1_000_000_000
  global_batch_size: 128
optimizer:
  lr: 5.0e-4
scheduler:
  warmup_ratio: 0.02
  decay_ratio: 0.2
eval:
  every: 200
