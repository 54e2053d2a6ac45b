"""How a module is named, called and left, and how its arguments and results meet the file's."""

import random
import subprocess
import sys
from dataclasses import dataclass

import helpers
import numpy as np
import onnx
import pytest
from exported import Code, Code2, blamed, cnn, export, nn, torch
from helpers import ROOT, cli

import onnxcheck
from onnxcheck.testing import assert_same_model

LIMITER = ROOT / "models/limiter.onnxtxt"


def difference():
    net = Code2(lambda self, x, other: self.linear(x) - other.tanh(), linear=nn.Linear(4, 4))
    return net.eval(), (torch.randn(3, 4), torch.randn(3, 4))


def test_the_example_may_come_in_any_form_and_leaves_the_search_on():
    net, (x, other) = difference()
    model = export(net, (x, other))
    for original, inputs in (
        (net, (x, other)),
        (net, (x.numpy(), other.numpy())),
        (net, {"x": x, "other": other}),
        ((net, (x,), {"other": other}), None),
        (net, None),
    ):
        assert assert_same_model(original, model, inputs).search.trials
    assert assert_same_model(net, model, {"i0": x.numpy(), "i1": other.numpy()}).search is None


def test_inputs_are_paired_by_name_then_by_value():
    net, (x, other) = difference()
    swapped = Code2(lambda self, other, x: self.net(x, other), net=net)
    assert_same_model((net, (x, other)), export(swapped, (other, x), names=["other", "x"]))
    report = assert_same_model((net, (x, other)), export(swapped, (other, x)))
    assert "other=i0, x=i1" in report.notes[0].message
    assert not assert_same_model((net, (x, other)), export(swapped, (other, x)), names={"x": "i1"}).notes
    assert onnxcheck.compare((net, (x, other)), export(net, (x, other), names=["other", "x"])).findings


def test_an_input_that_the_module_lacks_is_refused():
    model = export(*difference())
    with pytest.raises(onnxcheck.InputError, match=r"no argument for the file's input.*--map"):
        onnxcheck.compare(nn.Linear(4, 4), model, torch.randn(3, 4))


def test_an_argument_that_the_file_has_frozen_is_a_finding():
    net, (x, other) = difference()
    frozen = Code(lambda self, x: self.net(x, self.other), net=net, other=other)
    assert onnxcheck.compare((net, (x, other)), export(frozen, (x,), free=0, names=["x"])).findings


def test_a_file_that_does_not_take_the_examples_size_is_a_finding():
    net, args = cnn()
    [finding] = onnxcheck.compare(net, export(net, args, free=0), torch.randn(3, 3, 12, 12)).findings
    assert finding.kind == "shape"


@dataclass
class Result:
    first: torch.Tensor
    rest: dict


def test_outputs_are_paired_by_value_within_any_container():
    linear, x = nn.Linear(4, 4), torch.randn(3, 4)
    model = export(Code(lambda self, x: (self.linear(x).sin(), self.linear(x)), linear=linear), (x,))
    net = Code(
        lambda self, x: Result(y := self.linear(x), {"sine": [y.sin(), None], "more": 2 * y}), linear=linear
    )
    report = assert_same_model(net, model, x)
    assert len(report.end_to_end) == 2 and "rest.more" in report.notes[0].message


def test_an_output_that_is_grossly_wrong_is_still_paired():
    linear, x = nn.Linear(4, 4), torch.randn(3, 4)
    model = export(Code(lambda self, x: (self.linear(x), self.linear(x).sin()), linear=linear), (x,))
    net = Code(lambda self, x: {"a": self.linear(x), "b": self.linear(x).cos()}, linear=linear)
    assert blamed(onnxcheck.compare(net, model, x)) == [""]


def test_an_output_that_only_the_file_has_is_named_and_cannot_be_the_goal():
    linear, x = nn.Linear(4, 4), torch.randn(3, 4)
    both = Code(lambda self, x: (self.linear(x), self.linear(x).sum(0)), linear=linear)
    model = export(both, (x,), output_names=["y", "total"])
    assert any("'total'" in line for line in assert_same_model(linear, model, x).not_checked)
    with pytest.raises(onnxcheck.InputError, match="returns no such tensor"):
        onnxcheck.compare(linear, model, x, outputs=["total"])


def test_the_report_has_the_tree_and_names_what_was_not_paired():
    built = cnn()
    report = assert_same_model(built, export(*built), search=False)
    assert [x.name for x in report.modules] == [name for name, _ in built[0].named_modules()]
    assert [x.name for x in report.modules if not x.paired] == ["0", "3"]
    assert {x.status for x in report.modules} == {"pass"}
    assert {node.module for node in report.nodes if node.op_type == "Gemm"} == {"9", "11", "13"}


def test_the_module_is_left_as_it_was():
    def counting(self, x):
        self.calls += 1
        self.seen.append(x)
        self.total += x.sum()
        return x * random.random() + np.random.rand()

    net, args = cnn()
    model = export(net, args)
    net.append(Code(counting, calls=0, seen=[], total=torch.zeros(()))).train()
    net[0].register_forward_hook(lambda *_: None)

    def state():
        tensors = [x.clone().tolist() for x in (*net.state_dict().values(), net[-1].total, *args)]
        flags = [(x.training, len(x._forward_hooks), len(x._forward_pre_hooks)) for x in net.modules()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        settings = torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()
        return tensors, flags, generators, settings, net[-1].calls, len(net[-1].seen)

    before = state()
    assert onnxcheck.compare((net, args), model).findings
    assert state() == before
    net(*args).sum().backward()


def test_a_scripted_module_is_checked():
    net, args = cnn()
    model = export(net, args)
    net[9].weight.data *= 1.01
    assert onnxcheck.compare(torch.jit.trace(net, args), model, args, search=False).verdict == "fail"


def test_a_file_that_is_no_graph_is_a_finding():
    built = cnn()
    model = export(*built)
    del model.graph.initializer[0]
    assert blamed(onnxcheck.compare(built, model)) == [""]


def test_the_command_takes_a_module_of_a_package_and_gives_the_line_of_forward(tmp_path):
    done = cli("compare", "models.limiter:build", LIMITER, "--json", tmp_path / "report.json", cwd=ROOT)
    [finding] = onnxcheck.load_report(tmp_path / "report.json").findings
    assert (done.returncode, finding.module, finding.module_class) == (1, "limiter", "Limiter")
    source = (ROOT / "models/limiter.py").read_text().splitlines()
    assert finding.module_file.endswith("limiter.py") and "def forward" in source[finding.module_line - 1]


def test_a_mistake_in_build_shows_the_users_own_traceback(tmp_path):
    (tmp_path / "net.py").write_text("def build():\n    return 1 / 0\n")
    done = cli("compare", "net.py:build", LIMITER, cwd=tmp_path)
    assert done.returncode == 2 and "line 2, in build" in done.stderr and "ZeroDivisionError" in done.stderr
    assert "onnxcheck/" not in done.stderr


@pytest.mark.parametrize(
    ("original", "message"),
    [
        ("net.pt", "never loaded"),
        ("net.py", "net.py:build"),
        ("none.py:build", "no file"),
        ("os:sep", "expected"),
    ],
)
def test_what_is_no_module_is_refused(original, message):
    with pytest.raises(onnxcheck.InputError, match=message):
        onnxcheck.compare(original, LIMITER)


def test_torch_is_imported_only_for_a_module(tmp_path):
    onnx.save(export(*cnn()), tmp_path / "a.onnx")
    code = """if True:
        import sys, onnxcheck
        assert onnxcheck.compare("a.onnx", "a.onnx").verdict == "pass" and "torch" not in sys.modules
        sys.modules["torch"] = None
        onnxcheck.compare("net.py:build", "a.onnx")
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert "pip install torch" in done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_module_on_a_gpu_is_checked_and_stays_there():
    net, (x,) = cnn()
    model = export(net, (x,))
    assert_same_model(net.cuda(), model, x.cuda())
    assert all(parameter.is_cuda for parameter in net.parameters())


def test_outputs_that_are_equal_on_the_example_are_told_apart_later():
    linear, x = nn.Linear(4, 4), torch.randn(3, 4)
    net = Code(lambda self, x: (y := self.linear(x), y.clamp(-9, 9)), linear=linear)
    assert_same_model(net, export(Code(lambda self, x: self.net(x)[1], net=net), (x,)), x)


def test_a_head_that_the_file_lacks_is_no_pass():
    layers, x = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}, torch.randn(3, 4)
    model = export(Code(lambda self, x: (y := self.a(x), y.relu()), **layers), (x,))
    as_tuple = Code(lambda self, x: (y := self.a(x), self.b(y.relu())), **layers)
    assert blamed(onnxcheck.compare(as_tuple, model, x)) == ["b"]
    as_dict = Code(lambda self, x: {"states": (y := self.a(x)), "pooled": self.b(y.relu())}, **layers)
    assert onnxcheck.compare(as_dict, model, x).verdict == "inconclusive"


def test_outputs_in_another_order_get_a_note():
    net, x = Code(lambda _, x: (x.sin(), x.cos())), torch.randn(3, 4)
    [note] = assert_same_model(net, export(Code(lambda _, x: (x.cos(), x.sin())), (x,)), x).notes
    assert "another order" in note.message


def test_an_example_without_data_is_refused():
    with pytest.raises(onnxcheck.InputError, match="without data"):
        onnxcheck.compare(nn.Linear(4, 4), LIMITER, torch.empty(3, 4, device="meta"))


def test_feedback_passes_over_an_output_that_only_the_file_has():
    net = Code2(lambda _, x, other: {"y": (x + other).cos(), "next": x + other})
    file = helpers.model(
        "(float[1, 4] x, float[1, 4] other) => (float[1, 4] y, float[1, 4] next, int64[2] extra)",
        "next = Add (x, other) y = Cos (next) extra = Shape (next)",
    )
    args = torch.randn(1, 4), torch.randn(1, 4)
    report = onnxcheck.compare((net, args), file, feedback={"next": "other"}, generate=2)
    assert (report.verdict, report.generation.steps) == ("pass", 2)


class Frozen(dict):
    """As the settings of a module of diffusers are."""

    def update(self, *_):
        raise TypeError("it is frozen")


def test_a_frozen_dict_is_left_alone():
    net = Code(lambda self, x: x.tanh() * self.config["gain"], config=Frozen(gain=2))
    args = (torch.randn(3, 4),)
    assert_same_model((net, args), export(net, args), search=False)
    assert net.config == {"gain": 2}


def test_a_tensor_in_a_dict_is_put_back():
    net = Code(lambda self, x: self.cache["total"].add_(x).tanh(), cache={"total": torch.zeros(4)})
    file = helpers.model("(float[4] x) => (float[4] y)", "y = Tanh (x)")
    report = onnxcheck.compare((net, (torch.randn(4),)), file, search=False)
    assert (report.verdict, net.cache["total"].tolist()) == ("pass", [0] * 4)
