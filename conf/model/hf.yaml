# Any causal model in transformers. Set model.config to an architecture, or model.init_from to published weights.
family: hf
