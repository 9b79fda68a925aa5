"""What the Dice losses share, for formulas."""

from __future__ import annotations

from tvmops import lang
from tvmops.lang.values import Like, Value


class Dice:
    """A row of probabilities p, with ``q = 1 - p``, and of labels z. Its score is ``hits / (hits + misses)``.

    That is ``(2Σpz + above) / (Σp + Σz + below)``, with squares below the line if it is `squared`. Summing the misses
    keeps the digits of a small loss, which 1 minus the score would lose.
    """

    def __init__(self, p: Value, q: Value, z: Value, squared: Like, above: Like, below: Like) -> None:
        self._p, self._z, self._squared = p, z, squared
        extra, lacking = p * (1 - z), q * z
        self._hits = 2 * lang.sum(p * z) + above
        self._misses = lang.sum(lang.where(squared, (extra - lacking) ** 2, extra + lacking)) + (below - above)
        self._total = self._hits + self._misses
        self.loss = lang.where(self._total == 0, 0, self._misses / self._total)

    def slopes(self) -> list[Value]:
        """Those of the loss in p and in z. They use the score itself, which is small where the loss is nearly 1."""
        share = lang.where(self._total == 0, 0, 1 / self._total)
        score, pairs = self._hits * share, ((self._p, self._z), (self._z, self._p))
        return [(lang.where(self._squared, 2 * own, 1) * score - 2 * other) * share for own, other in pairs]
