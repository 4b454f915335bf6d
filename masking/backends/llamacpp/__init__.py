"""GGUF models, run in this process by llama.cpp."""
