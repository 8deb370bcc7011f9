name: cosine_with_restarts
