# Qwen2.5-72B: 72,706,203,648 parameters.
family: llama
vocab_size: 152064
hidden_size: 8192
num_layers: 80
num_heads: 64
num_kv_heads: 8
intermediate_size: 29568
model_type: qwen2
qkv_bias: true
norm_eps: 1.0e-5
rope_theta: 1000000
context_length: 131072
