# OLMo 2 1B: 1,484,916,736 parameters.
family: llama
vocab_size: 100352
hidden_size: 2048
num_layers: 16
num_heads: 16
num_kv_heads: 16
intermediate_size: 8192
qk_norm: all_heads
post_norm: true
norm_eps: 1.0e-6
rope_theta: 500000
