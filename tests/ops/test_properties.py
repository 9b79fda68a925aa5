"""Every operator at drawn shapes, layouts, types, options and values, against its reference and finite differences."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calls import CHECKED_IN_CI, FORMULAS, OPERATORS, STATS, mapped
from helpers import DEVICES, assert_accurate, marks_of, sweep
from tvmops import dtypes
from tvmops.checks import formulas, suites
from tvmops.checks.suite import Case, real, stored
from tvmops.nested import each, listed

LAYOUTS = {
    "contiguous": lambda values: values,
    "column-major": lambda values: values.copy("F"),
    "sliced": lambda values: np.stack([values, values], -1)[..., 0],
    "reversed": lambda values: np.flip(np.flip(values).copy()) if values.ndim else values,
}


class Drawing:
    """Draws the parts of a case. A `smooth` one is small and moderate, and keeps away from every kink."""

    def __init__(self, data, dtype, smooth=False):
        self.draw, self.dtype, self.smooth = data.draw, dtype, smooth
        self.random = np.random.default_rng(self.draw(st.integers(0, 999)))

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def size(self, least=0, most=70):
        return self.draw(st.integers(1, 5) if self.smooth else st.integers(least, most))

    def shape(self, least=1, most=4, may_be_empty=True):
        sizes = [2, 1, 3, 5] if self.smooth else [2, 1, 3, 5, 8, 17, 33, 130, *[0] * may_be_empty]
        lists = st.lists(st.sampled_from(sizes), min_size=least, max_size=most)
        return tuple(self.draw(lists.filter(lambda shape: math.prod(filter(None, shape)) <= 40_000)))

    def rows_and_classes(self):
        return self.shape(0, 2), self.size(1)

    def broadcastable(self, shape):
        return tuple(self.pick(size, 1) for size in shape)[self.draw(st.integers(0, len(shape))) :]

    def values(self, shape, reach=1.0, special=(0.0, -0.0, math.inf, -math.inf, math.nan)):
        """Of either sign. The magnitudes go as far as the type's limits to the power of `reach`."""
        if self.smooth:
            count = math.prod(shape)
            spaced = 0.5 + (self.random.permutation(count) + self.random.uniform(0, 0.5, count)) / count
            return (spaced * self.random.choice([-1, 1], count)).reshape(shape)
        limits = ml_dtypes.finfo(dtypes.NUMPY[self.dtype])
        scales = [1, 4, 30, 0.01, (float(limits.max) / 8) ** reach, float(limits.tiny) ** reach]
        scale = self.random.choice(self.draw(st.lists(st.sampled_from(scales), min_size=1, max_size=2)), shape)
        values = np.round(self.random.standard_normal(shape), self.pick(17, 1)) * scale
        odd = self.random.random(shape) < self.pick(0, 0, 0.01, 0.2)
        return stored(np.where(odd, self.pick(*special), values), self.dtype)

    def weights(self, shape):
        values = self.random.uniform(0.25, 3, shape) * (self.random.random(shape) < 0.9)
        return stored(values, self.pick(*dtypes.ALL))

    def some(self, **makers):
        """Each option is drawn or left to its default."""
        return {name: make() for name, make in makers.items() if self.draw(st.booleans())}

    def loss_options(self):
        normalizer = self.some(normalizer=lambda: self.pick(3.5, 0, 1e-3, np.array([7], np.int32)))
        return {"reduction": self.pick("none", "sum", "mean"), **normalizer}

    def class_labels(self, shape, count):
        kind = self.pick("int64", *dtypes.INTEGERS)
        ignored = self.pick(127, 0, *[-100] * kind.startswith("int"))
        labels = np.where(
            self.random.random(shape) < self.pick(0.1, 0, 0.9), ignored, self.random.integers(0, count, shape)
        )
        return stored(labels, kind), {"ignore_index": ignored}

    def power(self):
        return self.pick(2.0, 1.0, 0.0, 3.0, 2.5, 1.5, 0.5, 0.3, -1.0, -2.5, 40.0, 1000.0, math.inf, -math.inf)

    def sigmoid_loss(self):
        (rows, classes), options = self.rows_and_classes(), self.loss_options()
        shape = (*rows, classes)
        if self.pick(False, True):
            labels = np.where(
                self.random.random(shape) < 0.5, self.random.random(shape), self.random.integers(0, 2, shape)
            )
            labels = stored(labels, self.pick("float32", self.dtype, "float64", "bool", "uint8"))
            options["label_kind"] = "dense"
        else:
            labels, ignoring = self.class_labels(rows, classes + 1)
            options |= {"label_kind": "class", **ignoring}
        options |= self.some(sample_weight=lambda: self.weights(self.pick(labels.shape, self.broadcastable(shape))))
        # The bounds hold where each weighted element is finite.
        return (self.values(shape, reach=0.8), labels), options

    def sigmoid_focal_loss(self):
        (x, labels), options = self.sigmoid_loss()
        options |= {"gamma": self.pick(2.0, 0.0, 0.3, 1.0, 1.5, 8.0, 20.0), "alpha": self.pick(0.25, None, 0.0, 1.0)}
        if options["label_kind"] == "class":
            options |= self.some(weight=lambda: self.weights(x.shape[-1] + self.pick(0, 1)))
        return Case((x, labels), options)

    def sigmoid_cross_entropy_with_logits(self):
        (x, labels), options = self.sigmoid_loss()
        options |= self.some(pos_weight=lambda: self.weights(self.broadcastable(x.shape)))
        return Case((x, labels), {**options, "normalize": "normalizer" not in options and self.pick(False, True)})

    def softmax_loss(self):
        rows, classes = self.rows_and_classes()
        labels, ignoring = self.class_labels(rows, classes)
        weights = self.some(
            weight=lambda: self.weights(classes), sample_weight=lambda: self.weights(self.broadcastable(rows))
        )
        return (self.values((*rows, classes), reach=0.8), labels), self.loss_options() | ignoring | weights

    def softmax_cross_entropy(self):
        (x, labels), options = self.softmax_loss()
        axis = self.draw(st.integers(-x.ndim, x.ndim - 1))
        if self.pick(False, True):
            labels = stored(self.random.dirichlet(np.ones(x.shape[-1]), x.shape[:-1]), self.pick("float32", self.dtype))
            labels = np.moveaxis(labels, -1, axis).copy()
            del options["ignore_index"]
        options |= {"axis": axis, "label_smoothing": self.pick(0.0, 0.1, 1.0)}
        return Case((np.moveaxis(x, -1, axis).copy(), labels), options)

    def softmax_focal_loss(self):
        arguments, options = self.softmax_loss()
        own = {"gamma": self.pick(2.0, 0.0, 0.3, 1.0, 5.0, 20.0), "alpha": self.pick(0.25, None, 1.0)}
        return Case(arguments, options | own)

    def head(self, rows, classes, whose=""):
        features = self.size()

        def finite(*shape):
            return self.values(shape, reach=0.05, special=(0.0, -0.0))

        options = self.some(
            bias=lambda: finite(classes),
            logit_scale=lambda: self.pick(0.125, -0.7, 0.0),
            softcap=lambda: self.pick(2.0, 30.0, 1e4),
        )
        return (finite(*rows, features), finite(classes, features)), {whose + key: one for key, one in options.items()}

    def linear_cross_entropy(self):
        rows, classes = self.rows_and_classes()
        (labels, ignoring), (layer, options) = self.class_labels(rows, classes), self.head(rows, classes)
        options |= self.some(
            weight=lambda: self.weights(classes),
            sample_weight=lambda: self.weights(self.broadcastable(rows)),
            label_smoothing=lambda: self.pick(0.1, 1.0),
            z_loss=lambda: self.pick(1e-4, 0.5),
        )
        return Case((*layer, labels), self.loss_options() | ignoring | options)

    def linear_token_stats(self):
        rows, classes = self.rows_and_classes()
        (labels, ignoring), (layer, options) = self.class_labels(rows, classes), self.head(rows, classes)
        outputs = STATS[:3] if self.smooth else self.draw(st.permutations(STATS))[: self.pick(1, 3, 6)]
        return Case((*layer, labels), {"outputs": outputs, "temperature": self.pick(1, 0.3, 4)} | ignoring | options)

    def linear_divergence(self):
        rows, classes = self.rows_and_classes()
        (student, options), (teacher, further) = self.head(rows, classes), self.head(rows, classes, "teacher_")
        options |= self.some(
            beta=lambda: self.pick(1.0, 0.5, 0.01, 0.999),
            temperature=lambda: self.pick(0.3, 4),
            sample_weight=lambda: self.weights(self.broadcastable(rows)),
            return_entropy=lambda: not self.smooth,
        )
        return Case((*student, *teacher), self.loss_options() | options | further)

    def label_smooth(self):
        rows, classes = self.rows_and_classes()
        x = self.values((*rows, classes))
        prior = [self.weights(self.broadcastable(x.shape))] if self.pick(False, True) else []
        return Case((x, *prior), {"epsilon": self.pick(0.1, 0.0, 1.0, 1e-9, 0.75)})

    def p_norm(self):
        p = self.power()
        shape = self.shape(may_be_empty=p >= 0)
        axes = tuple(self.draw(st.lists(st.integers(0, len(shape) - 1), unique=True)))
        options = {"axis": self.pick(axes, None, -1), "keepdims": self.pick(False, True)}
        return Case((self.values(shape),), {"p": p, "ties": self.pick("all", "split"), **options})

    def normalize(self):
        p = self.power()
        shape = self.shape(may_be_empty=p >= 0)
        first = self.draw(st.integers(0, len(shape) - 1))
        axis = self.pick(first, tuple(range(first, self.draw(st.integers(first + 1, len(shape))))))
        # For a p other than 2, the norm must fit float64. For p < 0, so must the result and its sum fit the type.
        x = self.values(shape, reach=0.4 if p < 0 else 1 if p == 2 or self.dtype != "float64" else 0.8)
        return Case((x,), {"p": p, "axis": axis, "eps": self.pick(1e-12, 1e-3, 0.77)})

    def mul(self):
        left, depth, right = (self.pick((self.size(most=most),), self.shape(2, 2)) for most in (70, 300, 70))
        left, right = ((1, 3) if math.prod(side) > 300 else side for side in (left, right))
        depth = depth[:1] if math.prod(depth) > 1100 else depth
        x, y = self.values((*left, *depth), reach=0.4), self.values((*depth[::-1], *right), reach=0.4)
        return Case((x, y), {"x_num_col_dims": len(left), "y_num_col_dims": len(depth)})

    def linear(self):
        rows, features, outputs = self.shape(0, 2), self.size(most=300), self.size(most=70)
        x, w = (
            self.values((*own, features), reach=0.4) for own in ((1, 3) if math.prod(rows) > 300 else rows, [outputs])
        )
        return Case((x, w, self.values((outputs,), reach=0.4))[: self.pick(2, 3)], {})

    def global_norm(self):
        p = self.power()
        shapes = [self.shape(0, 3, may_be_empty=p >= 0) for _ in range(self.pick(1, 2, 5))]
        return Case(([self.values(shape) for shape in shapes],), {"p": p})

    def clip_by_global_norm_(self):
        arguments, options = self.global_norm()
        return Case(
            arguments, {**options, "max_norm": self.pick(1.0, 1e-3, 0.0, math.inf), "eps": self.pick(0.0, 0.25)}
        )

    def formula(self, operator):
        """Its arrays lie in their ranges, and all but the first may be the same in each row."""
        definition, (rows, length) = OPERATORS[operator].definition, self.rows_and_classes()
        choice, formula = self.pick(*definition.formulas().items())
        shared = [at for at in range(1, len(formula.arrays)) if self.pick(False, False, True)]
        arrays = formulas._arrays(definition, choice, self.random, rows, length + 2, shared)
        arrays = [
            one if one is None or np.asarray(one).dtype.kind == "i" else stored(one, self.dtype) for one in arrays
        ]
        options = definition.examples[choice] | self.loss_options()
        options |= self.some(**{name: lambda: self.pick(0.5, 1.0) for name in formula.numbers})
        shape = formulas._Call(definition, arrays, options).shapes.result
        return Case(tuple(arrays), options | self.some(sample_weight=lambda: self.weights(self.broadcastable(shape))))

    def case(self, operator):
        def laid_out(value):
            return mapped(lambda values: LAYOUTS[self.pick(*LAYOUTS)](values), value)

        arguments, options = self.formula(operator) if operator in FORMULAS else getattr(self, operator)()
        return Case(laid_out(arguments), {name: laid_out(value) for name, value in options.items()})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sweep(dtypes.FLOATS, ["float32", "bfloat16"]))
@pytest.mark.parametrize("operator", sweep(OPERATORS, CHECKED_IN_CI))
@given(data=st.data())
def test_any_call_is_within_its_bound(operator, dtype, data):
    assert_accurate(operator, Drawing(data, dtype).case(operator), dtype)


@pytest.mark.parametrize("target", [pytest.param(name, marks=marks_of(name)) for name in DEVICES], indirect=True)
@pytest.mark.parametrize("operator", sweep(OPERATORS, ["softmax_cross_entropy", "mul", "normalize", "label_smooth"]))
@settings(max_examples=30)
@given(data=st.data())
def test_any_call_on_a_device_is_within_its_bound(operator, target, data):
    assert_accurate(operator, Drawing(data, "float32").case(operator), target=target)


@pytest.mark.parametrize("options", [{"logit_scale": -0.7}, {"logit_scale": -0.7, "softcap": 30.0}])
def test_a_confident_row_of_scaled_logits(options, target):
    x, w = np.float32([[1.1], [1.2], [1.3]]), np.float32([[-29.3], [3]])
    assert_accurate("linear_cross_entropy", Case((x, w, np.zeros(3, int)), options), target=target)


def test_a_confident_row_whose_label_has_all_the_weight(target):
    options = {"weight": np.float32([0.9, 0]), "label_smoothing": 0.1}
    assert_accurate("softmax_cross_entropy", Case((np.float32([[20, 0]]), np.array([0])), options), target=target)


# A formula's gradients are held to derived ones, and CIoU's leaves out the slope of its α on purpose.
@pytest.mark.slow
@pytest.mark.parametrize(
    "operator", [one for one in OPERATORS if suites.load(one).differentiable and one not in FORMULAS]
)
@settings(max_examples=30)
@given(data=st.data())
def test_gradients_match_finite_differences(operator, data):
    drawing, tests = Drawing(data, "float64", smooth=True), suites.load(operator)
    (arguments, options), (function, gradient, *_) = drawing.case(operator), OPERATORS[operator].functions
    result = function(*arguments, **options)
    upstream = each(lambda one: drawing.random.uniform(0.5, 2, one.shape), result)

    def weighted(results):
        return np.ravel(np.multiply(listed(upstream), listed(results)))

    slopes = listed(gradient(upstream, *(arguments if tests.gradient_reads_inputs else ()), **options))
    inputs = [*arguments[: tests.differentiable], *([options["bias"]] if "bias" in options else [])]

    for values, slope in zip(inputs, [slope for slope in slopes if slope is not None], strict=True):
        start, step = values.copy(), 1e-6
        # A single element, and then all at once.
        single = np.arange(values.size).reshape(values.shape) == drawing.random.integers(values.size)
        for direction in (real(single), drawing.random.uniform(-1, 1, values.shape)):
            sums = []
            for distance in (-2, -1, 1, 2):
                values[...] = start + distance * step * direction
                sums.append(math.fsum(weighted(function(*arguments, **options))))
            values[...] = start
            difference = np.dot([1, -8, 8, -1], sums) / (12 * step)
            # A difference magnifies the rounding of the sums, some units in their last place, by 1 / step.
            rounding = 1e-14 / step * max(np.abs(weighted(result)).sum(), 1)
            assert abs(difference - (slope * direction).sum()) <= 1e-7 * np.abs(slope * direction).sum() + rounding
