# Qwen3-8B: 8,190,735,360 parameters.
family: llama
vocab_size: 151936
hidden_size: 4096
num_layers: 36
num_heads: 32
num_kv_heads: 8
intermediate_size: 12288
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
