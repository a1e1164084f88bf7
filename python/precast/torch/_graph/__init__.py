"""Finds what Precast can run in a graph of Dynamo's or of torch.export's, and runs it."""
