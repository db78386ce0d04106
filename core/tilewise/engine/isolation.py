"""Finding the culprit of a failed batch."""

import traceback
from collections.abc import Callable

from tilewise.contract.errors import EngineDeadError


def isolate[T](run: Callable[[list[T]], None], items: list[T]) -> list[tuple[T, Exception]]:
    """Runs the items together, then by halves while that fails. Returns those that fail alone.

    This also retries smaller a batch that ran out of memory. A `run` that raises must be safe to repeat.
    """
    try:
        if items:
            run(items)
    except EngineDeadError:
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold the failed batch's tensors
        if len(items) == 1:
            return [(items[0], error)]
    else:
        return []
    middle = len(items) // 2
    return isolate(run, items[:middle]) + isolate(run, items[middle:])
