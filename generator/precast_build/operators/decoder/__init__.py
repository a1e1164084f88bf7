"""The small operators of a decoder's step: the norm, sampling, and those of `precast.llm`."""
