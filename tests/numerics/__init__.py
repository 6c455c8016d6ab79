"""Every operation on every dtype, against references that share no code with shark_tk."""
