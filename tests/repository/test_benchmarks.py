"""The benchmark's own check runs, and can fail."""

import pytest

from benchmarks import measure
from benchmarks.cases import Case
from sjlt import SJLTProjection


@pytest.mark.parametrize("transposed", [False, True])
def test_the_check_before_timing(form, transposed, monkeypatch):
    case = Case("tiny", 3, 500, 16, 2, "float32", transposed=transposed)
    proj = SJLTProjection(case.d, case.k, case.c, device="cpu", seed=0)
    if form == "tables":
        proj.rand_indices.random_(case.k)
    measure.check(proj, case, case.random_input("cpu"))
    call = measure.operation(proj, case)
    monkeypatch.setattr(measure, "operation", lambda *_: lambda x: -call(x))
    with pytest.raises(AssertionError, match="is wrong"):
        measure.check(proj, case, case.random_input("cpu"))
