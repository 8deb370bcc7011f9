# Qwen2.5-3B: 3,085,938,688 parameters.
family: llama
vocab_size: 151936
hidden_size: 2048
num_layers: 36
num_heads: 16
num_kv_heads: 2
intermediate_size: 11008
model_type: qwen2
qkv_bias: true
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
tie_embeddings: true
