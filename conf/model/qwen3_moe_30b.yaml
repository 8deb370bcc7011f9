# Qwen3-30B-A3B: 30,532,122,624 parameters, of which 3,353,032,704 are active.
family: llama
vocab_size: 151936
hidden_size: 2048
num_layers: 48
num_heads: 32
num_kv_heads: 4
intermediate_size: 6144
head_dim: 128
qk_norm: head
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
num_experts: 128
experts_per_token: 8
expert_size: 768
