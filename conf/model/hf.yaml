# Any causal model of transformers: name it with model.config, or its weights with model.init_from.
family: hf
