# Qwen2.5-32B: 32,763,876,352 parameters.
family: llama
vocab_size: 152064
hidden_size: 5120
num_layers: 64
num_heads: 40
num_kv_heads: 8
intermediate_size: 27648
model_type: qwen2
qkv_bias: true
norm_eps: 1.0e-5
rope_theta: 1000000
context_length: 131072
