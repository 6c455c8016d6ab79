"""Shows how generated code differs between two commits. `python -m tests.replay` runs it."""
