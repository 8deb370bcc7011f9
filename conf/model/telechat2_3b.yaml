# 3,070,528,512 parameters.
family: telechat
vocab_size: 131072
hidden_size: 3072
num_layers: 24
num_heads: 24
intermediate_size: 6144
