# Qwen3-0.6B: 596,049,920 parameters.
family: llama
vocab_size: 151936
hidden_size: 1024
num_layers: 28
num_heads: 16
num_kv_heads: 8
intermediate_size: 3072
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
tie_embeddings: true
