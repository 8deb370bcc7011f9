# Qwen2.5-0.5B: 494,032,768 parameters.
family: llama
vocab_size: 151936
hidden_size: 896
num_layers: 24
num_heads: 14
num_kv_heads: 2
intermediate_size: 4864
model_type: qwen2
qkv_bias: true
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 32768
tie_embeddings: true
