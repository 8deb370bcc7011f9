# The resolved configuration, as llmtrain last started this run.
run:
  name: ferry
  dir: run
  job_id: '0'
  seed: 0
  devices: 1
  hang_minutes: 10.0
model:
  family: llama
  init_from: null
  vocab_size: 257
  hidden_size: 8
  num_layers: 1
  num_heads: 1
  num_kv_heads: 1
  intermediate_size: 32
  model_type: mixtral
  head_dim: 8
  tie_embeddings: false
  padding_id: null
  norm_eps: 1.0e-05
  qk_norm: none
  post_norm: false
  sliding_window: 0
  full_attention_layers: []
  rope_theta: 50000.0
  rope_scaling: none
  rope_factor: null
  rope_original_length: null
  rope_ramp: null
  rope_attention_factor: null
  context_length: 4096
  qkv_bias: false
  gate_up_bias: false
  attention_output_bias: false
  down_bias: false
  num_experts: 4
  experts_per_token: 2
  expert_size: 8
  shared_experts: 0
  dense_layers: []
  normalize_top_k: true
  router: softmax
  router_aux_loss: 0.01
  router_z_loss: 0.001
  init_std: 0.02
  attention_dropout: null
  hidden_dropout: null
data:
  format: auto
  path: prepared
  weights: null
  tokenizer: null
  eod_token: null
  split_pattern: null
  start_token: false
  seq_len: 16
  seed: 0
  text_field: null
  encoding: null
  text_split: none
  dtype: null
  skip_bad: false
  special_tokens: false
  subset: null
  split: train
  val_split: null
  revisions: {}
  workers: 0
  tokenize_limit_gb: 5.0
  cache_dir: null
  mask_documents: false
  template: auto
  template_date: null
  fields: {}
  ignore_fields: []
  loss_mask: true
  pack: true
  val_path: null
  val_fraction: 0.1
train:
  steps: 6
  tokens: null
  epochs: null
  stop_at: 3
  max_minutes: null
  skip_batches: []
  global_batch_size: 2
  batch_ramp:
  - - 1
    - 72.0
  micro_batch_size: 2
  precision: fp32
  compile: false
  tf32: false
  gradient_checkpointing: false
  grad_clip: 1.0
  deterministic: false
  memory_check: true
eval:
  every: 100
  max_tokens: 262144
  seq_len: 16
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  momentum: 0.95
scheduler:
  name: cosine
  warmup_tokens: null
  warmup_steps: null
  warmup_ratio: null
  warmup_start_lr: 0.0
  decay_tokens: 0
  decay_steps: 0
  decay_ratio: 1.0
  min_lr: 0.0
  power: 1.0
  cycles: 1
zero:
  stage: null
  offload_optimizer: false
  offload_parameters: false
  deepspeed: {}
parallel:
  shard: 1
  tensor: 1
  context: 1
  pipeline: 1
  virtual_stages: 1
  expert: 1
lora:
  rank: 0
  alpha: null
  dropout: 0.0
  targets: []
  also_train: []
  train_tokens_from: null
checkpoint:
  every: 0
  every_minutes: 30.0
  keep: 1
  keep_optimizer: 5
  milestones: []
  final_optimizer: false
  background: true
  shard_gb: 32.0
  resume: auto
  new_data: true
divergence:
  rollback: true
  max_rollbacks: 5
  patience: 10
  spike: 0.5
log:
  every: 1
  tensorboard: false
  profile: []
wandb:
  mode: disabled
  project: llmtrain
  entity: null
