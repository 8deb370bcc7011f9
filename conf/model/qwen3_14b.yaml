# Qwen3-14B: 14,768,307,200 parameters.
family: llama
vocab_size: 151936
hidden_size: 5120
num_layers: 40
num_heads: 40
num_kv_heads: 8
intermediate_size: 17408
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
