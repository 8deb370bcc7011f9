"""GGUF, the file that llama.cpp runs. A model that llama.cpp would compute differently is refused."""
