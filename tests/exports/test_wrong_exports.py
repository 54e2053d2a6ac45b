"""A fault of an export is laid to the innermost submodule, with its cause."""

from functools import cache

import numpy as np
import pytest
from exported import Code, Code2, between_linears, blamed, blocks, cnn, export, nn, torch
from helpers import reproduce
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxcheck


@cache
def exported_cnn(dynamo):
    torch.manual_seed(0)
    return export(*cnn(), dynamo=dynamo)


def scale(at, name, factor):
    return lambda net: getattr(net[at], name).data.mul_(factor)


def put(at, submodule):
    return lambda net: net.__setitem__(at, submodule)


EDITS = {
    "a folded Conv": (scale(3, "weight", 1.00001), "3", "weight is 0.9999"),
    "a Conv without a bias": (scale(0, "weight", 1.00001), "0", "weight is 0.9999"),
    "another Conv": (lambda net: net[3].reset_parameters(), "3", "the weights differ"),
    "a folded norm's scale": (scale(4, "weight", 1.0001), "4", "weight is 0.9999 times"),
    "a folded norm's mean": (scale(4, "running_mean", 0), "4", "statistics"),
    "a Linear": (scale(9, "weight", 1.00001), "9", "weight is 0.99999 times"),
    "one weight": (lambda net: net[11].weight.data[2, 3].add_(0.01), "11", "the weights differ"),
    "a transposed weight": (
        lambda net: net[11].weight.data.copy_(net[11].weight.T.clone()),
        "11",
        "transposed",
    ),
    "training": (lambda net: net.train(), "1", "the module is in training mode"),
    "dropout": (lambda net: net[7].train(), "7", "training mode"),
    "another pool": (put(6, nn.AvgPool2d(2)), "6", "avg_pool2d"),
    "another GELU": (put(10, nn.GELU("tanh")), "10", "approximate=tanh"),
    "an op that only the file has": (put(10, nn.Identity()), "10", "the module has no such op"),
    "an op that only the module has": (put(7, nn.Tanh()), "7", "the file lacks tanh"),
    "a last op": (lambda net: net.append(nn.Softmax(-1)), "14", "the file lacks softmax"),
    "a layout": (put(8, Code(lambda _, x: x.permute(0, 2, 3, 1).flatten(1))), "8", "permute"),
    "an epsilon": (lambda net: setattr(net[12], "eps", 1e-6), "12", "eps=1e-06"),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_found_at_its_submodule(name, dynamo):
    edit, module, cause = EDITS[name]
    net, args = cnn()
    edit(net)
    [finding] = onnxcheck.compare((net, args), exported_cnn(dynamo), search=False).findings
    assert finding.module == module and cause in finding.cause
    assert finding.module_class == type(net.get_submodule(module)).__name__
    assert set(finding.nodes) <= {node.name for node in exported_cnn(dynamo).graph.node}


def test_a_fault_is_found_below_the_rounding_of_float16():
    net, args = cnn()
    model = convert_float_to_float16(export(net, args))
    net[12].eps = 1e-6
    assert blamed(onnxcheck.compare((net, args), model, search=False)) == ["12"]


def test_an_export_in_training_mode_is_one_finding():
    net, args = cnn()
    model = export(net, args, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    torch.manual_seed(0)
    [finding] = onnxcheck.compare(cnn(), model, search=False).findings
    assert finding.modules == ["1", "4", "7"] and "exported in training mode" in finding.cause


def test_one_fault_in_repeated_layers_is_one_finding_and_two_faults_are_two():
    net, args = blocks()
    model = export(net, args)
    for block in net[1:]:
        block[2].eps = 1e-3
    [finding] = onnxcheck.compare((net, args), model).findings
    assert finding.modules == [f"{at}.2" for at in range(1, 6)] and len(finding.places) == 5
    net[3][0].bias.data += 0.01
    assert sorted(blamed(onnxcheck.compare((net, args), model))) == ["1.2", "3.0"]


def test_another_checkpoint_is_one_finding():
    model = export(*blocks())
    [finding] = onnxcheck.compare(blocks(), model).findings
    assert finding.module == "" and "another checkpoint" in finding.cause


def unrolled(self, x):
    return torch.stack([self.cell(x[:, step]) for step in range(x.shape[1])], 1)


BAKED = {
    "a number": (lambda _, x: x / x.abs().max().item(), "a value was baked in"),
    "NumPy": (lambda _, x: x * torch.tensor(np.abs(x.detach().numpy()).max()), "a value was baked in"),
    "a length": (lambda _, x: x + x.sum(1, True) / float(x.shape[1]), "a size of the example was baked in"),
    "a shape": (
        lambda _, x: x.reshape(int(x.shape[0] * x.shape[1]), 8),
        "a size of the example was baked in",
    ),
    "a branch on a value": (lambda _, x: x / 2 if x.max() > 50 else x, "a branch is missing: the condition"),
    "a branch on a length": (lambda _, x: x.tanh() if x.shape[1] > 100 else x, "a branch is missing"),
    "a branch that was taken": (lambda _, x: x.tanh() if x.shape[1] > 1 else x, "a branch is missing"),
    "a loop": (unrolled, "a loop was unrolled"),
}


@pytest.mark.parametrize("name", BAKED)
def test_the_search_finds_what_the_example_hides(name):
    function, cause = BAKED[name]
    built = between_linears(function, cell=nn.Linear(8, 8))
    model = export(*built, free=2)
    assert onnxcheck.compare(built, model, search=False).verdict == "pass"
    [finding] = onnxcheck.compare(built, model).findings
    assert finding.module == "1" and cause in finding.cause and finding.sample > 0


def test_repeated_indices_are_tried_though_onnx_leaves_them_open():
    def deposit(self, x, places):
        return self.slots.index_add(0, places, x)

    built = (
        Code2(deposit, slots=nn.Parameter(torch.randn(8, 4))),
        (torch.randn(3, 4), torch.tensor([5, 0, 2])),
    )
    model = export(*built, opset_version=15)
    assert blamed(onnxcheck.compare(built, model)) == [""]


def test_an_input_on_which_the_module_fails_is_discarded():
    def short_only(_, x):
        assert x.shape[1] < 8
        return x

    built = between_linears(short_only)
    report = onnxcheck.compare(built, export(*built, free=2))
    assert report.verdict == "pass" and report.search.discarded


def test_a_fault_of_the_candidate_is_laid_to_a_submodule():
    built = cnn()
    report = onnxcheck.compare(
        built, export(*built), candidate="faulty:op=MaxPool,fault=scale,size=1e-3", search=False
    )
    assert blamed(report) == ["6"] and "the backend computes them wrongly" in report.findings[0].cause


def test_tolerances_replace_the_yardstick():
    net, args = cnn()
    model = export(net, args)
    net[9].weight.data *= 1.001
    assert onnxcheck.compare((net, args), model, search=False, atol=0.1).verdict == "pass"
    assert blamed(onnxcheck.compare((net, args), model, search=False, atol=2e-5, rtol=1e-5)) == ["9"]


def test_a_reproducer_shows_the_fault_without_torch(tmp_path):
    net, args = cnn()
    model = export(net, args)
    net[6] = nn.AvgPool2d(2)
    [finding] = onnxcheck.compare((net, args), model, reproducers=tmp_path).findings
    [folder] = tmp_path.iterdir()
    done = reproduce(finding.reproducer)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "torch" not in (folder / "reproduce.py").read_text()
    readme = (folder / "README.md").read_text()
    assert "avg_pool2d(" in readme and "--inputs" not in readme
