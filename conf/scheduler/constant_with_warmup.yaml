name: constant_with_warmup
