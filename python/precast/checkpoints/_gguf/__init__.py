"""Reads GGUF files. Its modules need the `gguf` package, which is an optional extra."""
