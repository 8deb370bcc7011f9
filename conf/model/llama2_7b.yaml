# 6,738,415,616 parameters.
family: llama
vocab_size: 32000
hidden_size: 4096
num_layers: 32
num_heads: 32
intermediate_size: 11008
