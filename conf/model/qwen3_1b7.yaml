# Qwen3-1.7B: 1,720,574,976 parameters.
family: llama
vocab_size: 151936
hidden_size: 2048
num_layers: 28
num_heads: 16
num_kv_heads: 8
intermediate_size: 6144
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
tie_embeddings: true
