# 13,015,864,320 parameters.
family: llama
vocab_size: 32000
hidden_size: 5120
num_layers: 40
num_heads: 40
intermediate_size: 13824
