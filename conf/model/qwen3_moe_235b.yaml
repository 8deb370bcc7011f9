# Qwen3-235B-A22B: 235,093,634,560 parameters, of which 22,190,763,520 are active.
family: llama
vocab_size: 151936
hidden_size: 4096
num_layers: 94
num_heads: 64
num_kv_heads: 4
intermediate_size: 12288
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
num_experts: 128
experts_per_token: 8
expert_size: 1536
