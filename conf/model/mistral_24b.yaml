# Mistral Small 3: 23,572,403,200 parameters.
family: llama
vocab_size: 131072
hidden_size: 5120
num_layers: 40
num_heads: 32
num_kv_heads: 8
intermediate_size: 32768
model_type: mistral
head_dim: 128
rope_theta: 100000000
context_length: 32768
