"""The budgets of GPU kernels hold for one case of each pattern, and the count can fail."""

from unittest import mock

import pytest

from budget.machine_code import Code, Resources
from helpers import command
from tvmops.tracing.functions import OPERATORS

# The cases define users' operators, which other tests must not meet.
with mock.patch.dict(OPERATORS):
    from budget import cases, counting

SAMPLE = """
.text.sample:
        /*0000*/                   MOV R0, RZ ;
.L_x_1:
        /*0010*/               @P0 BRA `(.L_x_2) ;
        /*0020*/                   LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0030*/                   LDG.E.128 R8, desc[UR4][R2.64+0x200] ;
        /*0040*/                   BRA `(.L_x_3) ;
.L_x_2:
        /*0050*/                   LDG.E R4, desc[UR4][R2.64] ;
        /*0060*/                   LDG.E R5, desc[UR4][R2.64+0x4] ;
        /*0070*/                   LDG.E R6, desc[UR4][R2.64+0x8] ;
        /*0080*/                   LDG.E R7, desc[UR4][R2.64+0xc] ;
.L_x_3:
        /*0090*/                   LDG.E.64.CONSTANT R14, desc[UR4][R12.64] ;
        /*00a0*/                   FADD R0, R0, R5 ;
        /*00b0*/                   LDG.E.128 R16, desc[UR4][R2.64+0x400] ;
        /*00c0*/               @P1 BRA `(.L_x_5) ;
.L_x_4:
        /*00d0*/                   FADD R0, R0, R0 ;
        /*00e0*/               @P2 BRA `(.L_x_4) ;
.L_x_5:
        /*00f0*/                   STG.E.128 desc[UR4][R2.64], R16 ;
        /*0100*/               @P3 BRA `(.L_x_1) ;
        /*0110*/                   EXIT ;
        /*0120*/                   NOP;
"""


def test_a_trip_is_counted_without_its_inner_loop():
    (trip,) = Code(SAMPLE, "sample").trips
    assert trip._asdict() == {
        "instructions": 10,
        "unaligned": 11,
        "loaded": 48,
        "stored": 16,
        "looked_up": 8,
        "in_flight": 32,
    }


@pytest.mark.parametrize(
    ("registers", "threads", "shared", "expected"),
    [(32, 256, 0, 1), (64, 256, 0, 0.5), (65, 256, 0, 0.375), (32, 128, 65536, 0.1875)],
)
def test_occupancy(registers, threads, shared, expected):
    assert Resources(registers, 0, 0).occupancy("sm_90", threads, shared) == expected


def faults(name, arch, is_simple=False):
    case = next(case for case in cases.every() if case.name == name)
    launches, kernels = counting.count(counting.calls_of(case), arch, is_simple)
    assert kernels
    return list(counting.faults(case, launches, kernels))


#: A map with rows, a flat one, one of cells, a softmax, columns, a table, the products of a head, and a user's two.
PATTERNS = {
    "focal, class labels, float32": "sm_80",
    "cross-entropy, bfloat16": "sm_90",
    "GIoU, float32": "sm_80",
    "softmax cross-entropy, bfloat16": "sm_90",
    "2-norm of columns, float32": "sm_80",
    "clipping, 300 arrays, float32": "sm_80",
    "linear cross-entropy, 128256 classes, bfloat16": "sm_80",
    "a gated activation, float32": "sm_90",
    "RMS norm, float32": "sm_90",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PATTERNS)
def test_a_case_is_within_its_budgets(name):
    assert faults(name, PATTERNS[name]) == []


@pytest.mark.slow
def test_the_simple_kernels_are_not():
    found = "\n".join(faults("cross-entropy, float32", "sm_80", is_simple=True))
    assert "instructions a byte" in found
    assert "registers, of at most 64" in found


@pytest.mark.slow
def test_show_prints_machine_code():
    assert "LDG.E.128" in command("show", "label_smooth", "--target", "cuda", "--arch", "sm_90", "--form", "sass")
    assert "add --target cuda" in command("show", "label_smooth", "--form", "sass", status=2)
