"""Puts the small kernels into the graph that Dynamo records of a vLLM model.

A layer then is an unbroken chain of dependent launches. Whatever is not recognised stays as it is.
"""
