"""Measures ckptd beside its peers, in one run. `python -m benchmarks --help` lists the parts."""
