"""Cut a long formula into stages, each a loop of its own over a few cache lines.

A CPU overlaps the iterations of a loop only as far as its queue of waiting instructions reaches. One long chain of
dependent operations fills that queue, and its constants do not fit the registers. Short chains do neither.
"""

from __future__ import annotations

import collections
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

    readers, highest = collections.defaultdict[int, list[int]](list), max(height.values(), default=0)
    for field in fields:
        readers[height[field]].append(last_reader[field])
    #: For the fields up to each height: the least cost, and the height below which later stages take over.
    best = [(0, 0)] * (depth + 1)
    for top in range(depth + 1, highest + 1):
        stores, options = 0, []
        # A field is stored if it lies above the cut and is read at or below it.
        pending = collections.Counter[int]()
        for bottom in range(top - 1, top - depth - 1, -1):
            pending.update(readers[bottom + 1])
            stores += len(readers[bottom + 1]) - pending[bottom + 1]
            options.append((best[bottom][0] + stores + 1, bottom))
        best.append(min(options))

    found, top = [], highest
    while top > depth:
        bottom = best[top][1]
        found.append([field for field in fields if last_reader[field] <= bottom < height[field] <= top])
        top = bottom
    return found
