# @package _global_
# Shrinks any recipe so that it runs in seconds on a CPU.
# It keeps the model family, ZeRO stage, precision, LoRA, optimizer and scheduler.
# It drops the recipe's parallel layout, which needs a cluster. Keys that you add, such as parallel.shard=2, still apply.
model:
  init_from: null
  vocab_size: 0
  hidden_size: 64
  num_layers: 2
  num_heads: 0
  num_kv_heads: 0
  intermediate_size: 0
data:
  path: null
  weights: null
  val_path: null
  val_split: null
  tokenizer: null
  seq_len: 64
train:
  steps: 10
  global_batch_size: 8
  batch_ramp: []
parallel:
  shard: 1
  tensor: 1
  context: 1
  pipeline: 1
  virtual_stages: 1
  expert: 1
eval:
  max_tokens: 1024
log:
  every: 1
