"""Progress bars on standard error, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    label: str, *, in_bytes: bool = False, show: bool = True
) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the amount done and the total."""
    if not (show and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda _done, _total: None
        return

    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=None)

        def update(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if done >= total:  # Its drawing thread must not disturb what is timed next.
                bar.stop()

        yield update
