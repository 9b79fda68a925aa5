"""Cut a long formula into stages, each a loop of its own over a few cache lines.

A CPU overlaps the iterations of a loop only as far as its queue of waiting instructions reaches. One long chain of
dependent operations fills that queue, and its constants do not fit the registers. Short chains do neither.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from tvmops.lang.field import Field, reachable


def cut(roots: list[Field], is_given: Callable[[Field], bool], depth: int) -> list[list[Field]]:
    """For each stage but the last, the fields that it leaves in memory for later ones.

    Every field is computed as late as it can be. No chain within a stage is longer than `depth`, and of the cuts that
    achieve this, those with the fewest stores are taken.
    """
    fields = [field for field in reachable(roots, stop=is_given) if not is_given(field)]
    #: The longest way from a field to a root, and the shortest such way among the fields that read it.
    height = dict.fromkeys(fields, 1)
    last_reader = {field: 0 for field in roots if field in height}
    for field in reversed(fields):
        for given in filter(height.__contains__, field.inputs):
            height[given] = max(height[given], height[field] + 1)
            last_reader[given] = min(last_reader.get(given, height[field]), height[field])

    @functools.cache
    def best(top: int) -> tuple[int, list[list[Field]]]:
        """The cost and the stages for the fields up to the height `top`."""
        if top <= depth:
            return 0, []
        options = []
        for bottom in range(top - depth, top):
            kept = [field for field in fields if last_reader[field] <= bottom < height[field] <= top]
            cost, later = best(bottom)
            options.append((cost + len(kept) + 1, [kept, *later]))
        return min(options, key=lambda option: option[0])

    return best(max(height.values(), default=0))[1]
