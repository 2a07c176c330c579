"""Results are bit-identical on any number of threads."""

import pytest

from tests.kernels.graphs import (
    F32,
    F64,
    Compiled,
    as_tuple,
    assert_close,
    assert_same_bits,
    crossed,
    generated,
    run_guarded,
)  # fmt: skip
from tests.kernels.large import LARGE


@crossed(LARGE, (F32, F64), count=1)
@pytest.mark.sampled(5)
def test_one_to_sixteen_threads_agree(name, setting):
    case, sizes = LARGE[name]
    compiled = generated(case, setting, None if setting.symbolic else sizes)
    given = case.samples(setting.dtype, sizes)
    alone = compiled.open().run(given)
    if exact := case.in_type(setting.dtype).exact:
        expected = as_tuple(exact(*given))
    else:
        expected = Compiled(case.graph(setting.dtype, sizes)).open().run(given)
    for actual, wanted in zip(alone, expected, strict=True):
        assert_close(actual, wanted)
    for threads in range(2, 17):
        session = compiled.open(threads)
        assert session.threads == threads
        assert_same_bits(run_guarded(session, given, alone, "end"), alone)
