"""What exported models need beside routines and formulas: attention, and the CPU's products."""
