"""The four commands on a finite model, whether it came with probabilities, counts or limits."""
