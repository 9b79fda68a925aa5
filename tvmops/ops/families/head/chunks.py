"""The loop over chunks of the kept rows. It makes their logits, and takes their gradient back through the layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tvmops import dtypes
from tvmops.formats.spec import Entry, Kind, Param, params
from tvmops.ops.families.head import layer_steps as steps
from tvmops.ops.families.head import rows as kept_rows
from tvmops.ops.families.head.pieces import FINISH
from tvmops.ops.families.head.rows import Rows
from tvmops.tracing.routines import Given, Holds

#: The most bytes of a chunk, unless a single row needs more.
CHUNK_BYTES = 128 << 20
#: A half type's dw is summed in float32. The host's chunk then takes no more than the rounded dw will, or this much.
SMALL_CHUNK_BYTES = 30 << 20
#: On a device, each chunk costs launches and a pass over all of dw. There it grows with w, up to this many times.
_MOST_GROWTH = 8
#: The rows of a device's large tiles.
_TILE = 128
TEMPERATURES = (1e-8, 1e8)
#: Those that every operator of the head launches.
ENTRIES = (*kept_rows.ENTRIES, *steps.ENTRIES, FINISH)


class Layer(NamedTuple):
    """One head, whose `logit_scale` and `softcap` have the temperature in them. A `softcap` of 0 is none."""

    #: What the names of its parameters begin with.
    whose: str
    x_type: str
    w_type: str
    features: Given
    w_transposed: Given
    x: Given
    w: Given
    #: In the type of the arithmetic.
    bias: Given
    logit_scale: Given
    softcap: Given

    @staticmethod
    def of(given: Any, dtype: str, whose: str = "") -> Layer:
        """From a routine's arguments. A call from Python also names the types, which are else `dtype`."""
        types = (getattr(given, f"{whose}{name}", dtype) for name in Layer._fields[1:3])
        *plain, scale, softcap = (getattr(given, whose + name) for name in Layer._fields[3:])
        temperature = getattr(given, "temperature", 1.0)
        return Layer._make([whose, *types, *plain, scale / temperature, softcap / temperature])

    @property
    def gathered_type(self) -> str:
        """That of x as the products read it."""
        return self.x_type if self.x_type == self.w_type else "float32"

    @property
    def rounds(self) -> bool:
        """Whether dlogits are rounded to bfloat16, so that the gradients' products can use the instructions for it."""
        return self.x_type == self.w_type == "bfloat16"


def layer_params(whose: str = "") -> tuple[Param, ...]:
    """The parameters of a routine that describe a `Layer`, but for its features."""
    return (
        *params(Kind.ARRAY, f"{whose}x {whose}w"),
        *params(Kind.INTEGER, f"{whose}w_transposed"),
        *params(Kind.ARRAY, f"{whose}bias"),
        *params(Kind.NUMBER, f"{whose}logit_scale {whose}softcap"),
    )


def layer_holds(whose: str = "") -> dict[str, Holds]:
    """What the arrays among those hold."""
    return {
        f"{whose}x": Holds(f"rows {whose}features", "given", is_required=True),
        f"{whose}w": Holds(f"classes {whose}features", "given", is_required=True),
        f"{whose}bias": Holds("classes"),
    }


class Gradients(NamedTuple):
    """Those of the first layer, in the type of the arithmetic. One whose address is 0 costs nothing."""

    dx: Given = 0
    dw: Given = 0
    dbias: Given = 0


GRADIENT_PARAMS = params(Kind.ARRAY, " ".join(Gradients._fields))
GRADIENT_HOLDS = {
    name: Holds(axes, is_written=True)
    for name, axes in zip(Gradients._fields, ("rows features", "classes features", "classes"), strict=True)
}
LOSS_HOLDS = {
    **dict.fromkeys(("sample_weight", "grad_output"), Holds("rows", is_required=True)),
    "normalizer": Holds("", is_required=True),
    "losses": Holds("rows", is_written=True),
    "reduced": Holds("", is_written=True),
}


class Chunk(NamedTuple):
    """Some of the kept rows, with the arguments for the pieces that work on their logits."""

    first: Given
    count: Given
    #: Those of `pieces.CHUNK`, with the logits of every layer.
    logits: dict[str, Given]
    #: Those of `pieces.DLOGITS`, which must be written before the loop goes on. All are 0 if no gradient is wanted.
    dlogits: dict[str, Given]


class Held:
    """What a forward pass leaves for a backward pass that `needs` these gradients.

    That is the logits of the first chunk, which the forward pass therefore takes last, and the statistics of all rows.
    Its chunks may be `scale` times the usual size.
    """

    def __init__(self, needs: Sequence[bool], scale: int) -> None:
        self.needs, self.scale = Gradients(*needs), scale
        #: The rows that were chosen then, whose runner holds the memory.
        self.rows: Rows | None = None
        self.buffers: dict[str, Given] = {}
        #: The number of shards, and the addresses by name.
        self.statistics: tuple[int, dict[str, Given]] | None = None

    def serves(self, rows: Rows) -> bool:
        """Whether the forward pass has run, and on as many rows. A NumPy array of labels may have changed since."""
        return self.rows is not None and self.rows is not rows and self.rows.count == rows.count


class _Loop:
    def __init__(
        self, rows: Rows, classes: Given, layers: Sequence[Layer], gradients: Gradients, held: Held | None
    ) -> None:
        self._rows, self._classes, self._layers, self._gradients = rows, classes, layers, gradients
        self._run, self._real = run, real = rows.run, rows.real
        self._holds, self._has_first = bool(held and not held.rows), bool(held and held.serves(rows))
        own, (dx, dw, dbias) = layers[0], held.needs if held else gradients
        self._is_wanted, self._is_rounded = run.any(dx, dw, dbias), run.any(dx, dw) if own.rounds else 0
        self._is_capped = run.pick(own.softcap, self._is_wanted, 0)
        widths = {
            **{f"{one.whose}x": (one.features, one.gathered_type) for one in layers},
            **{f"{one.whose}logits": (classes, real) for one in layers},
            "steepness": (run.pick(self._is_capped, classes, 0), real),
            "rounded": (run.pick(self._is_rounded, classes, 0), "bfloat16"),
            "dx": (run.pick(dx, own.features, 0), real),
        }
        budget, w_bytes = (
            CHUNK_BYTES * (held.scale if held else 1),
            classes * own.features * dtypes.ITEMSIZE[own.w_type],
        )
        if run.is_on_device:
            budget = max(budget, min(w_bytes, _MOST_GROWTH * CHUNK_BYTES))
        elif own.w_type in dtypes.HALVES:
            small = run.greatest(w_bytes, SMALL_CHUNK_BYTES)
            budget = run.pick(dw, run.least(small, budget), budget)
        row_bytes = sum(width * dtypes.ITEMSIZE[dtype] for width, dtype in widths.values())
        most = run.greatest(budget // run.greatest(row_bytes, 1), 1)
        tile = _TILE if run.is_on_device and most < rows.count and most > 4 * _TILE else 1
        most = most // tile * tile
        # As few chunks as fit, all of about one size. Without rows there is an empty one, which makes the gradients 0.
        self._end = run.greatest(rows.count, 1)
        pieces = (self._end + most - 1) // most
        # The rows of a held chunk are not multiplied again, so it takes all that fit.
        self._step, room = most if held else (self._end + pieces - 1) // pieces, run.least(rows.count, most)
        self._step = (self._step + tile - 1) // tile * tile
        self._last = (self._end - 1) // self._step * self._step
        self._buffers = held.buffers if held and self._has_first else {}
        if not self._buffers:
            self._buffers = {name: run.scratch(room * width, dtype)[0] for name, (width, dtype) in widths.items()}
        if held and self._holds:
            held.rows, held.buffers = rows, self._buffers

    def _move(self, entry: Entry, dtype: str, first: Given, count: Given, when: Given = 1, **arguments: Given) -> None:
        order = self._run.moved(self._rows.order, first, "int64")
        self._run.launch(entry, dtype, when, rows=count, kept=self._rows.kept, first=first, order=order, **arguments)

    def _logits(self, layer: Layer, place: dict[str, Given], count: Given) -> dict[str, Given]:
        run, x, z = self._run, self._buffers[f"{layer.whose}x"], self._buffers[f"{layer.whose}logits"]
        arguments = {
            f"{layer.whose}logits": z,
            f"{layer.whose}bias": run.pick(layer.softcap, 0, layer.bias),
            f"{layer.whose}logit_scale": run.pick(layer.softcap, 1.0, layer.logit_scale),
        }
        if self._has_first and not place["first"]:
            return arguments
        gather = steps.GATHER if layer.gathered_type == layer.x_type else steps.WIDEN
        self._move(gather, layer.x_type, place["first"], count, features=layer.features, values=layer.x, result=x)
        run.launch(
            steps.PROJECT if layer.gathered_type == layer.w_type else steps.PROJECT_MIXED,
            layer.w_type,
            **{"rows": count, "depth": layer.features, "columns": self._classes, **place},
            **{"left_transposed": 0, "right_transposed": run.pick(layer.w_transposed, 0, 1)},
            **{"left": x, "right": layer.w, "result": z},
        )
        steepness = run.pick(self._is_capped, self._buffers["steepness"], 0) if layer is self._layers[0] else 0
        run.launch(
            steps.CAP,
            self._real,
            layer.softcap,
            **{"rows": count, "classes": self._classes, **place, "logits": z, "bias": layer.bias},
            **{"logit_scale": layer.logit_scale, "softcap": layer.softcap, "capped": z, "steepness": steepness},
        )
        return arguments

    def _dlogits(self) -> dict[str, Given]:
        """Where the gradient by the product goes. The bias has its sums from the unrounded one."""
        run, unrounded = self._run, self._gradients.dbias if self._layers[0].rounds else self._is_wanted
        return {
            "dlogits": run.pick(unrounded, self._buffers["logits"], 0),
            "rounded": run.pick(self._is_rounded, self._buffers["rounded"], 0),
        }

    def _take_back(self, place: dict[str, Given], count: Given) -> None:
        run, own, classes, buffers = self._run, self._layers[0], self._classes, self._buffers
        (dx, dw, dbias), real, z = self._gradients, self._real, buffers["logits"]
        run.launch(
            steps.STEEPEN,
            real,
            self._is_capped,
            **{"rows": count, "classes": classes, **place, "values": z, "steepness": buffers["steepness"]},
            **self._dlogits(),
        )
        entry, left = (steps.ACCUMULATE_ROUNDED, buffers["rounded"]) if own.rounds else (steps.ACCUMULATE, z)
        run.launch(
            entry,
            own.w_type,
            dx,
            **{"rows": count, "depth": classes, "columns": own.features, **place, "accumulate": 0},
            **{"left_transposed": 0, "right_transposed": run.any(own.w_transposed)},
            **{"left": left, "right": own.w, "result": buffers["dx"]},
        )
        self._move(
            steps.SCATTER, real, place["first"], count, dx, features=own.features, values=buffers["dx"], result=dx
        )
        run.launch(
            entry,
            own.gathered_type,
            dw,
            **{"rows": classes, "depth": count, "columns": own.features, **place, "accumulate": place["first"]},
            **{"left_transposed": 1, "right_transposed": 0, "left": left, "right": buffers["x"], "result": dw},
        )
        run.launch(steps.BIAS_SUMS, real, dbias, outer=1, length=count, inner=classes, **place, values=z, result=dbias)

    def __iter__(self) -> Iterator[Chunk]:
        run, rows, dx = self._run, self._rows, self._gradients.dx
        capped = {"dlogits": self._buffers["logits"], "rounded": 0}
        dlogits = {name: run.pick(self._is_capped, capped[name], plain) for name, plain in self._dlogits().items()}
        dlogits = dict.fromkeys(dlogits, 0) if self._holds else dlogits
        for start in run.range(self._end, self._step):
            first = self._last - start if self._holds else start
            place, count = {"kept": rows.kept, "first": first}, run.least(self._step, rows.count - first)
            logits = {"rows": count, "classes": self._classes, **place}
            for layer in self._layers:
                logits |= self._logits(layer, place, count)
            yield Chunk(first, count, logits, dlogits)
            if not self._holds:
                self._take_back(place, count)
        # The rows that no chunk has covered are all skipped, and get zeros.
        rest, features = rows.all - rows.count, self._layers[0].features
        self._move(
            steps.SCATTER, self._real, rows.count, rest, run.pick(dx, rest, 0), features=features, values=dx, result=dx
        )


def of(
    rows: Rows, classes: Given, layers: Sequence[Layer], gradients: Gradients, held: Held | None = None
) -> Iterator[Chunk]:
    """Each chunk, with the logits of all `layers`."""
    return iter(_Loop(rows, classes, layers, gradients, held))
