"""Fit the polynomials of `tvmops.lang.vector_math` and print them as `tvmops/lang/coefficients.py`.

python tools/fit_polynomials.py > tvmops/lang/coefficients.py
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 50

# Name, the function that P approximates, its interval, and the number of coefficients in each precision.
FITS = [
    ("EXP2", "(2ʳ - 1) / r", lambda r: mp.expm1(r * mp.ln2) / r, (-0.5, 0.5), {"float32": 5, "float64": 11}),
    ("LOG1P", "log(1 + e) / e", lambda e: mp.log1p(e) / e, (0, 1), {"float32": 8, "float64": 20}),
    ("COARSE_LOG1P", "log(1 + e) / e", lambda e: mp.log1p(e) / e, (0, 1), {"float32": 7}),
    (
        "LOG2",
        "log₂(1 + f) / f",
        lambda f: mp.log1p(f) / f / mp.ln2,
        (mp.sqrt(0.5) - 1, mp.sqrt(2) - 1),
        {"float32": 8, "float64": 20},
    ),
    ("ATAN", "atan(√s) / √s", lambda s: mp.atan(mp.sqrt(s)) / mp.sqrt(s), (0, 1), {"float32": 8, "float64": 20}),
    ("ERF", "erf(√s) / √s", lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s), (0, 1), {"float32": 6, "float64": 12}),
    (
        "ERFC",
        "-log erfc(t + 2) / (t + 2)",
        lambda t: -mp.log(mp.erfc(t + 2)) / (t + 2),
        (-1, 4),
        {"float32": 8, "float64": 23},
    ),
]


def powers(count, of=lambda x: x, first=0):
    """The terms of a polynomial, highest power first."""
    return [lambda x, power=power: of(x) ** power for power in reversed(range(first, first + count))]


def share(e):
    return e / (1 + e)


def fit(function, interval, terms, fixed=lambda x: 0):
    """The minimax factors on `terms` for relative error, by Lawson's method. The term `fixed` has the factor 1."""
    low, high = map(mp.mpf, interval)
    points = [(low + high) / 2 + (high - low) / 2 * mp.cos(mp.pi * (i + 0.5) / 120) for i in range(120)]
    rows = [[term(x) / function(x) for term in terms] for x in points]
    rest = [1 - fixed(x) / function(x) for x in points]
    weights = [mp.mpf(1)] * len(points)
    for _ in range(20):
        weighted = mp.matrix([[weight * value for value in row] for weight, row in zip(weights, rows, strict=True)])
        solution = mp.lu_solve(weighted.T * mp.matrix(rows), weighted.T * mp.matrix(rest))
        errors = [abs(mp.fdot(row, solution) - one) for row, one in zip(rows, rest, strict=True)]
        weights = [weight * error / max(errors) for weight, error in zip(weights, errors, strict=True)]
    return list(solution), max(errors)


def show(name, formula, interval, fits):
    """Print the coefficients of each type. `fits` has them, with their error."""
    print(f"\n# {formula} on [{float(interval[0]):.4g}, {float(interval[1]):.4g}]\n{name} = {{")
    for dtype, (coefficients, error) in fits.items():
        print(f'    "{dtype}": (  # relative error {float(error):.1e} before rounding')
        for coefficient in coefficients:
            print(f"        {float(np.dtype(dtype).type(float(coefficient)))!r},")
        print("    ),")
    print("}")


def main():
    print('"""Minimax polynomials, highest power first. Written by tools/fit_polynomials.py."""')
    for name, formula, function, interval, counts in FITS:
        show(
            name, formula, interval, {dtype: fit(function, interval, powers(count)) for dtype, count in counts.items()}
        )
    # The two linear terms add up to e, so that the result is exact where e is tiny.
    terms = [*powers(2, first=2), lambda e: e - share(e), *powers(2, share, first=2)]
    found, error = fit(mp.log1p, (0, 1), terms, fixed=share)
    both = [*found, 1 - found[2]]
    formula = "in log(1 + e) = e·P(e) + s·Q(s), where s = e / (1 + e),"
    show("LOG1P_IN_E", f"P {formula}", (0, 1), {"float32": (both[:3], error)})
    show("LOG1P_IN_SHARE", f"Q {formula}", (0, 1), {"float32": (both[3:], error)})


if __name__ == "__main__":
    main()
