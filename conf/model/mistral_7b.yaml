# Mistral 7B v0.1: 7,241,732,096 parameters.
family: llama
vocab_size: 32000
hidden_size: 4096
num_layers: 32
num_heads: 32
num_kv_heads: 8
intermediate_size: 14336
sliding_window: 4096
context_length: 32768
