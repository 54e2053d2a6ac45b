"""onnx's node cases are the same whether one process makes them or several."""

from functools import partial

from onnxcheck.cases import published
from onnxcheck.jobs.conformance import pool
from onnxcheck.numerics.distance import identical


def test_helpers_make_the_cases_that_onnx_collects(monkeypatch):
    monkeypatch.setattr(published, "_made", [])
    shared = published.published_cases(partial(pool.local, 2))
    alone = published._of_all_modules()
    assert [(x.id, x.op_type, x.dtype, x.opset) for x in shared] == [
        (x.id, x.op_type, x.dtype, x.opset) for x in alone
    ]
    for one, other in list(zip(shared, alone, strict=True))[::20]:
        assert one.build().model == other.build().model
        assert identical(list(one.build().feeds.values()), list(other.build().feeds.values()))
