# Qwen3-32B: 32,762,123,264 parameters.
family: llama
vocab_size: 151936
hidden_size: 5120
num_layers: 64
num_heads: 64
num_kv_heads: 8
intermediate_size: 25600
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
