"""Benchmarks. Each runs beside its peer or limit in one run, and prints ratios."""
