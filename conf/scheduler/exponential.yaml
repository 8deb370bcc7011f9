name: exponential
min_lr: 1.0e-6
