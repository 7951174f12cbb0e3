"""Clocks and tables for the benchmarks."""

import time

import numpy as np


def seconds(work, budget=0.5, least=3):
    """The median time of a call, after one to warm up. A call longer than the budget runs once."""
    times = []
    while len(times) <= least or sum(times[1:]) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        if len(times) == 2 and times[1] > budget:
            break
    return float(np.median(times[1:]))


def table(*titles):
    """Print the head of a Markdown table, and return what prints a row."""

    def row(*entries):
        texts = (f"{float(f'{e:.3g}'):,g}" if isinstance(e, float) else str(e) for e in entries)
        print("|", " | ".join(texts), "|", flush=True)

    print()
    row(*titles)
    print("|" + "---|" * len(titles))
    return row
