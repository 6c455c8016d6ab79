"""From tile IR to an IREE module. pipeline.py names the stages. Internal."""
