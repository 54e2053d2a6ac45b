"""Generated inputs hold the categories that a model's encoders know, column by column."""

from helpers import model, run_plain

from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.inputs.samples import gather_samples

ML = '"": 20, "ai.onnx.ml": 3'


def generated(source):
    loaded = load(source).model
    infer(loaded)
    [sample] = gather_samples(loaded, dims={"N": 6})
    run_plain(source, sample.feeds)  # an encoder without `zeros` refuses what it does not know
    return sample.feeds


def test_joined_columns_get_their_own_categories():
    body = """both = Concat<axis = 1>(city, size) c = Gather<axis = 1>(both, first) s = Gather<axis = 1>(both, second)
        y = ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "Lima"], zeros = 0>(c)
        z = ai.onnx.ml.OneHotEncoder<cats_strings = ["S", "M", "L"], zeros = 0>(s)"""
    signature = "(string[N,1] city, string[N,1] size) => (float[N,1,2] y, float[N,1,3] z)"
    feeds = generated(
        model(signature, body, constants="int64[1] first = {0}, int64[1] second = {1}", opsets=ML)
    )
    assert set(feeds["city"].flat) == {"Oslo", "Lima"} and set(feeds["size"].flat) == {"S", "M", "L"}


def test_one_column_of_floats_can_be_a_category():
    body = """c = ai.onnx.ml.ArrayFeatureExtractor(x, last) i = Cast<to = 7>(c)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s = [100, 200], zeros = 0>(i)"""
    feeds = generated(
        model("(float[N,3] x) => (float[N,1,2] y)", body, constants="int64[1] last = {2}", opsets=ML)
    )
    assert set(feeds["x"][:, 2]) == {100, 200} and abs(feeds["x"][:, :2]).max() < 10
