"""The progress bar of a long call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[int], object]  # gets the number of units that have just been done


@contextmanager
def progress_bar(shown: bool, call: str, total: int | None, unit: str) -> Iterator[Report]:
    """A bar on the standard error stream, if it is `shown`. Without a `total` it only counts."""
    if not shown:
        yield lambda done: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc=call, unit=f" {unit}", unit_scale=total is not None) as bar:
        yield bar.update
