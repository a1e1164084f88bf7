"""The attention backend. `layer` and `tables` need no vLLM."""
