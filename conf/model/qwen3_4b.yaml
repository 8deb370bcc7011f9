# Qwen3-4B: 4,022,468,096 parameters.
family: llama
vocab_size: 151936
hidden_size: 2560
num_layers: 36
num_heads: 32
num_kv_heads: 8
intermediate_size: 9728
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
tie_embeddings: true
