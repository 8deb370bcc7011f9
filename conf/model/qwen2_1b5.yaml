# Qwen2.5-1.5B: 1,543,714,304 parameters.
family: llama
vocab_size: 151936
hidden_size: 1536
num_layers: 28
num_heads: 12
num_kv_heads: 2
intermediate_size: 8960
model_type: qwen2
qkv_bias: true
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 131072
tie_embeddings: true
