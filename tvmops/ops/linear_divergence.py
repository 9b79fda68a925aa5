"""The divergence between the softmaxes of two linear layers, for distillation. It never holds all the logits."""

from __future__ import annotations

import sys
import types
from typing import Any

from tvmops import dtypes
from tvmops.arrays import validate
from tvmops.arrays.array import Inputs
from tvmops.arrays.output import needs_and_outs
from tvmops.formats.spec import Kind, params, sizes, usual
from tvmops.ops.declaration import Floats, Fraction, Operand, Single, declare
from tvmops.ops.families import loss
from tvmops.ops.families.head import chunks, divergence_steps
from tvmops.ops.families.head.call import HeadLoss, LogitScale, Result, Softcap, Temperature
from tvmops.ops.families.head.chunks import Gradients, Layer
from tvmops.ops.families.head.pieces import CHUNK, DLOGITS, TOTAL, WRITING, real_piece
from tvmops.ops.families.head.rows import Rows
from tvmops.tracing.routines import Holds, Launcher, Routine, Runner

_TEACHER = "teacher_"
_BETAS = {"forward": (0, 0), "reverse": (1, 1), "mixture": (5e-324, 1 - sys.float_info.epsilon / 2)}
_BOTH = real_piece(
    "linear_divergence",
    "both",
    (
        *CHUNK,
        *params(Kind.NUMBER, "teacher_logit_scale beta"),
        *params(Kind.ARRAY, "teacher_logits teacher_bias share upstream losses entropy"),
        *DLOGITS,
    ),
    divergence_steps.both,
    tuple(_BETAS),
    domain=lambda _, variant: {"beta": (_BETAS[variant],)},
    usages=usual(*WRITING),
)


def _run(run: Runner, dtype: str, given: Any) -> None:
    weights = {"counted": given.counted, "sample_weight": given.sample_weight, "normalizer": given.normalizer}
    rows = Rows(run, dtypes.PRECISION[dtype], given.rows, given.classes, **weights)
    found, upstream = rows.new("losses entropy"), rows.arranged(given.grad_output)
    layers = Layer.of(given, dtype), Layer.of(given, dtype, _TEACHER)
    gradients = Gradients(given.dx, given.dw, given.dbias)
    for chunk in chunks.of(rows, given.classes, layers, gradients, getattr(given, "held", None)):
        own = rows.at(chunk.first, share=rows.share, upstream=upstream, **found)
        run.launch(_BOTH, rows.real, beta=given.beta, **chunk.logits, **own, **chunk.dlogits)
    rows.deliver_losses(found["losses"], given.losses, given.reduced)
    rows.restore(found["entropy"], given.entropy)


_ROUTINE = Routine(
    (
        *sizes("rows features teacher_features classes"),
        *chunks.layer_params(),
        *chunks.layer_params(_TEACHER),
        *params(Kind.NUMBER, "temperature beta"),
        *params(Kind.INTEGER, "counted"),
        *params(Kind.OPERAND, "sample_weight normalizer grad_output"),
        *params(Kind.ARRAY, "losses reduced entropy"),
        *chunks.GRADIENT_PARAMS,
    ),
    {
        **chunks.layer_holds(),
        **chunks.layer_holds(_TEACHER),
        **chunks.LOSS_HOLDS,
        "entropy": Holds("rows", is_written=True),
        **chunks.GRADIENT_HOLDS,
    },
    {
        "classes": ((1, loss.MOST_CLASSES),),
        **dict.fromkeys(("softcap", "teacher_softcap"), ((0, sys.float_info.max),)),
        "temperature": (chunks.TEMPERATURES,),
        "beta": ((0, 1),),
    },
    _run,
)


class _Divergence(HeadLoss):
    inputs = ("x", "w", "bias", "teacher_x", "teacher_w", "teacher_bias", "sample_weight", "normalizer")

    def prepare(
        self,
        x: Floats,
        w: Floats,
        teacher_x: Floats,
        teacher_w: Floats,
        *,
        beta: Fraction = 0.0,
        temperature: Temperature = 1.0,
        bias: Floats | None = None,
        logit_scale: LogitScale = 1.0,
        softcap: Softcap | None = None,
        teacher_bias: Floats | None = None,
        teacher_logit_scale: LogitScale = 1.0,
        teacher_softcap: Softcap | None = None,
        sample_weight: Operand | None = None,
        reduction: loss.Reduction = "none",
        normalizer: Single | None = None,
        return_entropy: bool = False,
    ) -> Inputs:
        """For each row, how far the student's softmax s is from the teacher's t. Only the student has gradients.

        Each has its logits as in `linear_token_stats`. A `beta` of 0 gives KL(t‖s), and 1 gives KL(s‖t). Between them
        it is ``β·KL(t‖m) + (1-β)·KL(s‖m)``, with ``m = β·t + (1-β)·s``. A row whose `sample_weight` is 0 is skipped.
        `return_entropy` gives ``(loss, entropy)``, with the entropy of s for each row.

        >>> float(linear_divergence([1.0], [[0.0], [0.0]], [1.0], [[0.0], [1e-9]]).round(24))
        1.25e-19
        """
        student = self.layer(x, w, bias)
        for name, given, shape in (("x", teacher_x, self.rows_shape), ("w", teacher_w, w.shape[:1])):
            if given.shape[:-1] != shape:
                expected = f"({''.join(f'{length}, ' for length in shape)}features), as {name} has"
                raise validate.bad_value(self.name, _TEACHER + name, f"has shape {given.shape}", expected)
        teacher = self.layer(teacher_x, teacher_w, teacher_bias, _TEACHER)
        self._logits = (logit_scale, softcap), (teacher_logit_scale, teacher_softcap)
        self._numbers, self._has_entropy = {"beta": beta, "temperature": temperature}, return_entropy
        self.loss_dtype = self.real_type
        return [*student, *teacher, *self.reduce(reduction, sample_weight, normalizer)]

    def further_results(self, inputs: Inputs, out: Any) -> tuple[Any, dict[str, Result]]:
        if not self._has_entropy:
            return out, {}
        _, outs = needs_and_outs(self.name, (True, True), out, 2, "the loss and the entropy")
        return outs[0], {"entropy": self.result(inputs, self.rows_shape, self.real_type, outs[1])}

    def run(self, inputs: Inputs, **arguments: Any) -> None:
        arguments |= self.layer_arguments(inputs[:3], *self._logits[0]) | self._numbers
        arguments |= self.layer_arguments(inputs[3:6], *self._logits[1], _TEACHER)
        _run(Launcher(self.place), self.precision, types.SimpleNamespace(**{"entropy": 0, **arguments}))


linear_divergence, linear_divergence_grad, linear_divergence_and_grad = declare(
    "linear_divergence",
    _Divergence,
    (_BOTH, *chunks.ENTRIES, TOTAL),
    _ROUTINE,
    grad="""The student's gradients ``(dx, dw, dbias)`` of `linear_divergence`, for the upstream gradient of the loss.

    One that `needs` leaves out is None and costs nothing, and so is dbias without a bias.

    >>> linear_divergence_grad(1.0, [1.0], [[0.0], [0.0]], [1.0], [[0.0], [np.log(3)]])[1]
    array([[ 0.25],
           [-0.25]])
    """,
    and_grad="""`linear_divergence`, and `grad_scale` times the gradients of the loss's sum, in four matrix products.

    >>> loss, (dx, dw, _) = linear_divergence_and_grad([1.0], [[0.0], [0.0]], [1.0], [[0.0], [np.log(3)]], beta=0.5)
    >>> float(loss.round(4)), dw.round(4).tolist()
    (0.0338, [[0.0639], [-0.0639]])
    """,
)
