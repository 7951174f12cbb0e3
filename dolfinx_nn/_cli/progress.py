"""A bar for the steps of a subcommand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress(steps: int, hidden: bool | None = None) -> Iterator[Callable[[str], None]]:
    """Give what announces each step. By default, the bar shows on a terminal only."""
    layout = "{desc} {bar} {n}/{total} [{elapsed}]"
    with tqdm(total=steps, disable=hidden, leave=False, bar_format=layout) as bar:

        def begin(step: str) -> None:
            bar.update()
            bar.set_description(step)

        yield begin
