"""Right exports stay quiet, with the search, whatever was done to the file afterwards."""

import onnx
import onnxruntime as ort
import pytest
from exported import Code, Code2, batch_norm, between_linears, blamed, blocks, cnn, export, nn, torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxcheck

F = nn.functional


def written_in_place(_, x):
    x = x.clone()
    x[:, :, :2] = 2 * x[:, :, 2:4]
    x[..., 5] += 1
    return x


def routed(self, x):
    weights, chosen = self.gate(x).softmax(-1).topk(2)
    results = torch.stack([expert(x) for expert in self.experts], -2)
    return (results.gather(-2, chosen[..., None].expand(-1, -1, -1, 8)) * weights[..., None]).sum(-2)


def attended(self, ids, keep):
    hidden = self.embed(ids)[:, None]
    return F.scaled_dot_product_attention(*self.qkv(hidden).chunk(3, -1), keep[:, None, None])


def attention():
    net = Code2(attended, embed=nn.Embedding(50, 8), qkv=nn.Linear(8, 24))
    return net.eval(), (torch.randint(50, (2, 7)), torch.arange(7) < torch.tensor([[7], [5]]))


def rms_norm():
    return between_linears(lambda _, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


SOUND = {
    "lstm": lambda: between_linears(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(8, 8, batch_first=True)),
    "reductions": lambda: between_linears(
        lambda _, x: x.cumsum(1) + x.logsumexp(1, True) + F.normalize(x, dim=-1)
    ),
    "steps": lambda: between_linears(lambda _, x: (4 * x).round() + (x > 0.1) + F.one_hot(x.argmax(-1), 8)),
    "in place": lambda: between_linears(written_in_place),
    "experts": lambda: between_linears(
        routed, gate=nn.Linear(8, 4), experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    ),
    "called twice": lambda: between_linears(lambda self, x: self.inner(self.inner(x)), inner=nn.Linear(8, 8)),
    "noise": lambda: between_linears(lambda _, x: x + torch.randn_like(x)),
    "rms norm": rms_norm,
    "attention": attention,
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_export_passes(name, dynamo):
    built = SOUND[name]()
    report = onnxcheck.compare(built, export(*built, dynamo=dynamo, free=2))
    assert (report.verdict, report.findings) == ("pass", [])
    assert report.search.trials > 10


def optimised(model, _, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.compose.add_prefix(onnx.load(folder / "optimised.onnx"), "other/")


def dynamic_int8(model, _, folder):
    quantization.quantize_dynamic(model, folder / "int8.onnx", weight_type=quantization.QuantType.QUInt8)
    return folder / "int8.onnx"


def static_int8(model, args, folder):
    class Reader(quantization.CalibrationDataReader):
        samples = iter([{"i0": args[0].numpy()}])

        def get_next(self):
            return next(self.samples, None)

    quantization.quantize_static(model, folder / "int8.onnx", Reader())
    return folder / "int8.onnx"


def float16(model, *_):
    return convert_float_to_float16(model)


@pytest.mark.parametrize("convert", [optimised, float16, dynamic_int8, static_int8])
@pytest.mark.parametrize("build", [cnn, rms_norm])
def test_a_file_that_was_converted_afterwards_passes(build, convert, tmp_path):
    built = build()
    report = onnxcheck.compare(built, convert(export(*built), built[1], tmp_path))
    assert (report.verdict, report.findings) == ("pass", [])


def test_an_epsilon_that_float16_has_clamped_is_no_other_function():
    net = nn.Sequential(nn.Linear(6, 64), nn.LayerNorm(64, eps=1e-12)).eval()
    built = net, (torch.randn(4, 6),)
    net[0].weight.data /= 16
    net[0].bias.data /= 16
    assert onnxcheck.compare(built, float16(export(*built, opset_version=14))).verdict == "pass"


def test_narrow_sites_are_ranked_by_submodule_and_a_remedy_names_them(tmp_path):
    built = blocks()
    model = export(*built)
    path = dynamic_int8(model, None, tmp_path)
    [error] = (x.relative_error for x in onnxcheck.compare(built, path, search=False).end_to_end)
    report = onnxcheck.compare(built, path, search=False, max_error=error / 2)
    assert {site.module for site in report.sites} == {"0", *(f"{at}.0" for at in range(1, 6))}
    assert [finding.max_error for finding in report.findings] == [error / 2]
    assert report.remedy.relative_error <= error / 2 and report.remedy.modules

    kept = {"nodes_to_exclude": report.remedy.nodes, "weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_dynamic(model, path, **kept)
    assert onnxcheck.compare(built, path, search=False, max_error=error / 2).verdict == "pass"


def test_equal_values_in_another_order_are_no_fault():
    built = between_linears(lambda _, x: x.gather(-1, x.relu().topk(6)[1]), outputs=6)
    assert onnxcheck.compare(built, export(*built)).verdict == "pass"


def test_a_wholly_masked_sequence_is_a_note_unless_the_user_gave_it():
    net, (ids, keep) = attention()
    model = export(net, (ids, keep), free=2, opset_version=14)
    for node in model.graph.node:  # as older exporters wrote it, without zeros for such a row
        if node.op_type == "IsNaN":
            node.op_type = "IsInf"
    report = onnxcheck.compare((net, (ids, keep)), model)
    assert report.verdict == "pass" and "masked" in [note.kind for note in report.notes]
    given = {"i0": ids.numpy(), "i1": (keep & torch.tensor([[True], [False]])).numpy()}
    assert blamed(onnxcheck.compare((net, (ids, keep)), model, given)) == [""]


def faint_signal(offset):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=1), nn.Conv2d(8, 8, 3), batch_norm(8))
    x = offset + torch.randn(2, 3, 12, 12)
    net[:2](x)
    return net.eval(), (x,)


@pytest.mark.parametrize(("offset", "modules"), [(2000, []), (0, ["3"])])
def test_statistics_may_differ_by_pytorchs_own_noise_and_no_more(offset, modules):
    net, args = faint_signal(offset)
    model = export(net, args)
    net[3].running_var *= 1 + 5e-5 * torch.randn(8)
    assert blamed(onnxcheck.compare((net, args), model)) == modules


def test_a_module_that_torch_export_cannot_capture_is_checked():
    def through_numpy(_, x):
        return x * 2 if x.detach().numpy().size else x

    net = nn.Sequential(nn.Linear(6, 8), Code(through_numpy)).eval()
    built = net, (torch.randn(2, 6),)
    assert onnxcheck.compare(built, export(*built)).verdict == "pass"
