# OLMo 2 7B: 7,298,617,344 parameters.
family: llama
vocab_size: 100352
hidden_size: 4096
num_layers: 32
num_heads: 32
num_kv_heads: 32
intermediate_size: 11008
qk_norm: all_heads
post_norm: true
norm_eps: 1.0e-6
rope_theta: 500000
