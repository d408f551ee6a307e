"""What every replica runs. The caller, the workers and the ranks of a job all run this same code."""
