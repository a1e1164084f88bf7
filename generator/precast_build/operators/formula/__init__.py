"""Formulas: one kernel for a fused piece of an exported model, such as a pooling or a norm."""
