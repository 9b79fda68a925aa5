"""Which rows of a batch are kept. The head works on those side by side, and puts their results back at the end."""

from __future__ import annotations

from typing import Any

from tvmops.formats.spec import Kind, params, sizes
from tvmops.lang.field import where
from tvmops.lang.graph import Graph, Map, Partition, Step
from tvmops.lang.vector_math import scaled
from tvmops.ops.families import softmax_steps
from tvmops.ops.families.head.pieces import OWNER, TOTAL, real_piece
from tvmops.ops.families.loss import MOST_CLASSES
from tvmops.ops.families.loss_steps import divisor_of, reciprocal
from tvmops.tracing.routines import Given, Runner


def _choose(graph: Graph) -> list[Step]:
    """The rows in a new order with the kept ones first, and in that order each one's class, its weight and its share.

    The share is the sample weight over the divisor.
    """
    (along, classes), real = graph.axes("rows classes"), graph.precision
    axes = (along,)
    read, count, faults = softmax_steps.read_labels(graph, axes, classes, counts_weights=True)
    found = softmax_steps.look_at_labels(graph, axes, {"read": read.label, "weights": read.weight}, count, faults)
    divisor, sample_weight = divisor_of(graph, count), graph.operand("sample_weight", axes)
    marks = {
        "marks": where(sample_weight.equals(0) | divisor.equals(0), -1, graph.temporary("read", axes, "int32")),
        "shares": scaled(sample_weight, reciprocal(graph, divisor)),
    }
    order, arranged = graph.array("order", axes, "int64"), {}
    for name, source, dtype in (
        ("label", "marks", "int32"),
        ("row_weight", "weights", real),
        ("share", "shares", real),
    ):
        graph.temporary(source, axes, dtype)
        arranged[name] = graph.table(source, order, 0, along, dtype)
    return [*found, Map(axes, marks), Partition(along, "marks"), Map(axes, arranged)]


def _arrange(graph: Graph) -> list[Step]:
    """An operand in the new order."""
    axes = graph.axes("rows")
    graph.temporary("read", axes, graph.precision)
    arranged = graph.table("read", graph.array("order", axes, "int64"), 0, axes[0])
    return [Map(axes, {"read": graph.operand("values", axes)}), Map(axes, {"result": arranged})]


def _restore(graph: Graph) -> list[Step]:
    """Values in the rows' own order, with 0 for a row that is skipped."""
    axes = graph.axes("rows")
    return [Map(axes, {"result": graph.table("values", graph.array("slot", axes, "int64"), 0, axes[0])})]


ENTRIES = _CHOOSE, _ARRANGE, _RESTORE = (
    real_piece(
        OWNER,
        "choose",
        (
            *sizes("rows classes"),
            *params(Kind.INTEGER, "ignore_index label_rules counted"),
            *params(Kind.OPERAND, "labels sample_weight normalizer"),
            *params(Kind.ARRAY, "weight order slot kept label row_weight share"),
        ),
        _choose,
        domain=lambda *_: {"classes": ((0, MOST_CLASSES),)},
    ),
    real_piece(
        OWNER,
        "arrange",
        (*sizes("rows"), *params(Kind.OPERAND, "values"), *params(Kind.ARRAY, "order result")),
        _arrange,
    ),
    real_piece(OWNER, "restore", (*sizes("rows"), *params(Kind.ARRAY, "slot values result")), _restore),
)


class Rows:
    """The rows of one call. Every array of it but `slot` is in the new order.

    `options` are the further arguments of the entry that chooses them.
    """

    def __init__(self, run: Runner, real: str, rows: Given, classes: Given, **options: Any) -> None:
        self.run, self.real, self.all = run, real, rows
        arrays = run.scratch(rows, "int64", "int64", "int32", real, real)
        self.order, self.slot, self.label, self.row_weight, self.share = arrays
        counter, one = run.counter(rows), run.constant(1.0)
        usual = {"ignore_index": 0, "label_rules": 0, "counted": 0, "sample_weight": one, "normalizer": one}
        run.launch(
            _CHOOSE,
            real,
            **{"rows": rows, "classes": classes, "labels": run.constant(0.0), **usual, **options},
            **dict(zip(("order", "slot", "label", "row_weight", "share"), arrays, strict=True)),
            kept=counter.address,
        )
        #: How many are kept, as an operand, and how many the chunks must cover.
        self.kept, self.count = counter.operand, counter.read()

    def new(self, names: str) -> dict[str, Given]:
        """An array with a number for each row, for each of the names."""
        return dict(zip(names.split(), self.run.scratch(self.all, *[self.real] * len(names.split())), strict=True))

    def at(self, first: Given, **arrays: Given) -> dict[str, Given]:
        """Those arrays from the row `first` on."""
        return {name: self.run.moved(address, first, self.real) for name, address in arrays.items()}

    def arranged(self, operand: Given) -> Given:
        """A new array with the operand's values."""
        (result,) = self.run.scratch(self.all, self.real)
        self.run.launch(_ARRANGE, self.real, rows=self.all, values=operand, order=self.order, result=result)
        return result

    def restore(self, values: Given, result: Given) -> None:
        """Write `values` in the rows' own order, unless `result` is not wanted."""
        self.run.launch(_RESTORE, self.real, result, rows=self.all, slot=self.slot, values=values, result=result)

    def deliver_losses(self, values: Given, losses: Given, reduced: Given) -> None:
        """Write each row's loss and their sum, where they are wanted."""
        (spare,) = self.run.scratch(self.all, self.real)
        losses = self.run.pick(losses, losses, self.run.pick(reduced, spare, 0))
        self.restore(values, losses)
        self.run.launch(TOTAL, self.real, reduced, size=self.all, losses=losses, reduced=reduced)
