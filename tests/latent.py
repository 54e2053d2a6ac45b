"""Conversions whose fault no ordinary sample shows, and sound ones that look like them.

Each is a pair of models, built from one template with two fillings. A faulty one names the node to blame.
"""

from dataclasses import dataclass

from helpers import model

ROWS = "(float[N,8] x) => (float[N,?] y)"
FIXED = "(float[4,8] x) => (float[4,8] y)"
TOKENS = "(float[B,S,4] x) => (float[B,?,4] y)"
IDS = "(int64[B,S] ids) => (float[B,S,2] y)"
MASKED = "(float[B,S] x, int64[B,S] attention_mask) => (float[B,S] y)"
ML = '"": 20, "ai.onnx.ml": 3'
WEIGHT = "float[8,8] w = {" + ", ".join(f"{(7 * i % 13 - 6) / 9:.3f}" for i in range(64)) + "}"


@dataclass(frozen=True)
class Case:
    signature: str
    body: str  # with "@" where the models differ
    original: str
    converted: str
    culprit: str = ""
    constants: str = ""
    opsets: str = '"": 20'

    def models(self):
        def filled(text):
            body, constants = self.body.replace("@", text), self.constants.replace("@", text)
            return model(self.signature, body, constants=constants, opsets=self.opsets)

        return filled(self.original), filled(self.converted)


def branch(condition, *, signature=FIXED, constants=""):
    """The branch that `condition` opens has a Sigmoid, which becomes a Cos."""
    body = f"""{condition} y = If(c) <
        then_branch = rare () => (float[?,?] a) {{ a = @(x) }},
        else_branch = usual () => (float[?,?] b) {{ b = Tanh(x) }}>"""
    return Case(signature, body, "Sigmoid", "Cos", "a", constants)


def table(changed):
    return ", ".join(f"{row / 100}, {-1 if row == changed else 1}" for row in range(1000))


def tree(values="0.5, 30, 0, 0, 0", missing="0, 0, 0, 0, 0", weights="1, 2, 3", mode="LEQ"):
    return f"""<n_targets = 1, nodes_treeids = [0, 0, 0, 0, 0], nodes_nodeids = [0, 1, 2, 3, 4],
        nodes_featureids = [0, 5, 0, 0, 0], nodes_truenodeids = [2, 3, 0, 0, 0], nodes_falsenodeids = [1, 4, 0, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "BRANCH_{mode}", "LEAF", "LEAF", "LEAF"], nodes_values: floats = [{values}],
        nodes_missing_value_tracks_true = [{missing}], target_treeids = [0, 0, 0], target_nodeids = [2, 3, 4],
        target_ids = [0, 0, 0], target_weights: floats = [{weights}]>"""


def forest(signature=ROWS, **change):
    body = "s = ai.onnx.ml.Scaler<offset = [100.0], scale = [0.25]>(x) y = ai.onnx.ml.TreeEnsembleRegressor @ (s)"
    return Case(signature, body, tree(), tree(**change), "y", opsets=ML)


SLICE = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] limit = {77}"
SIZE = "s = Shape(x) n = Gather(s, at)"
SOFTMAX = "e = Exp(x) t = ReduceSum(e, last) y = Div(e, t)"
LOOP = """y = Loop(trips, "", x) <body = step (int64 i, bool go, float[4,8] v) => (bool on, float[4,8] next) {
    on = Identity(go) m = Mul(v, gain) next = Min(m, limit) }>"""
NESTED = """c = Equal(mode, one) y = If(c) <then_branch = t () => (float[4,8] a) { a = Tanh(x) },
    else_branch = e () => (float[4,8] b) { top = ReduceMax<keepdims = 0>(x) d = Greater(top, far) b = If(d) <
        then_branch = tt () => (float[4,8] p) { p = @(x) }, else_branch = ee () => (float[4,8] q) { q = Neg(x) }> }>"""
KEYS = ", ".join(f'"k{number}"' for number in range(40))

FAULTY = {
    "truncation dropped": Case(
        TOKENS,
        "t = Tanh(x) @ y = Neg(cut)",
        "cut = Slice(t, zero, limit, one)",
        "cut = Identity(t)",
        "cut",
        SLICE,
    ),
    "truncation added": Case(
        TOKENS, "t = Tanh(x) @", "y = Neg(t)", "cut = Slice(t, zero, limit, one) y = Neg(cut)", "y", SLICE
    ),
    "truncation moved, behind a stride": Case(
        "(float[B,1,T] x) => (float[B,1,?] y)",
        "p = AveragePool<kernel_shape = [4], strides = [4]>(x) y = Slice(p, zero, limit, two)",
        "300",
        "299",
        "y",
        "int64[1] zero = {0}, int64[1] two = {2}, int64[1] limit = {@}",
    ),
    "truncation moved, before a maximum": Case(
        "(float[B,S,4] x) => (float[B,1,4] y)",
        "cut = Slice(x, zero, limit, one) y = ReduceMax(cut, one)",
        "512",
        "256",
        "cut",
        SLICE.replace("77", "@"),
    ),
    "window widened": Case(
        "(float[S,S] x) => (float[S,S] y)",
        f"{SIZE} r = Range(zero, n, at) u = Unsqueeze(r, last) d = Sub(u, window) @ y = Where(near, x, fill)",
        "g = Greater(r, d) c = LessOrEqual(r, u) near = And(g, c)",
        "near = LessOrEqual(r, u)",
        "near",
        "int64 zero = {0}, int64 at = {1}, int64[1] last = {-1}, int64 window = {128}, float fill = {0}",
    ),
    "loop left early": Case(
        "(float[4,8] x, int64 n) => (float[4,8] y)",
        """y = Loop(n, yes, x) <body = step (int64 i, bool go, float[4,8] v) => (bool on, float[4,8] next) {
        on = Less(i, most) next = Add(v, x) }>""",
        "100",
        "50",
        "y",
        "bool yes = {1}, int64 most = {@}",
    ),
    "ids narrowed": Case(
        "(int64[B,S] ids) => (float[B,S] y)", "k = Cast<to = @>(ids) y = Cast<to = 1>(k)", "6", "5", "k"
    ),
    "remainder of a negative number": Case(
        "(int64[8] x) => (int64[8] y)", "y = Mod<fmod = @>(x, by)", "0", "1", "y", "int64 by = {7}"
    ),
    "infinity replaced by another value": Case(
        FIXED, "c = IsInf(x) y = Where(c, fill, x)", "0", "1", "y", "float fill = {@}"
    ),
    "positions capped": Case(
        "(float[B,S] x) => (float[B,S] y)",
        f"{SIZE} r = Range(zero, n, at) p = Min(r, cap) f = Cast<to = 1>(p) y = Add(x, f)",
        "200",
        "128",
        "p",
        "int64 zero = {0}, int64 at = {1}, int64 cap = {@}",
    ),
    "batch baked in": Case(
        "(float[N,4,2] x) => (float[?,?] y)", "y = Reshape(x, to)", "-1, 8", "2, -1", "y", "int64[2] to = {@}"
    ),
    "squeeze loses its axes": Case(
        "(float[N,1,8] x) => (float[] y)",
        "t = Tanh(x) y = Squeeze(t@)",
        ", one",
        "",
        "y",
        "int64[1] one = {1}",
    ),
    "ceil_mode, on odd sizes": Case(
        "(float[1,1,T] x) => (float[1,1,?] y)",
        "y = MaxPool<kernel_shape = [2], strides = [2], ceil_mode = @>(x)",
        "1",
        "0",
        "y",
    ),
    "bound lowered": Case(
        ROWS, "y = Clip(x, low, top)", "600", "500", "y", "float low = {-1}, float top = {@}"
    ),
    "bound dropped, behind a layer": Case(
        FIXED,
        "m = MatMul(x, w) @ y = Neg(c)",
        "c = Max(m, low)",
        "c = Identity(m)",
        "c",
        f"float low = {{-90}}, {WEIGHT}",
    ),
    "bound dropped before an Exp": Case(
        FIXED, "@ y = Exp(c)", "c = Min(x, top)", "c = Identity(x)", "c", "float top = {50}"
    ),
    "bound in a loop": Case(
        FIXED, LOOP, "900", "700", "next", "int64 trips = {2}, float gain = {1.5}, float limit = {@}"
    ),
    "Relu dropped after an offset": Case(
        FIXED, "a = Add(x, far) @ y = Tanh(r)", "r = Relu(a)", "r = Identity(a)", "r", "float far = {7}"
    ),
    "slope changed after an offset": Case(
        FIXED, "a = Add(x, far) y = LeakyRelu<alpha = @>(a)", "0.1", "0.2", "y", "float far = {40}"
    ),
    "strict comparison": Case(
        FIXED, "c = @(x, at) y = Cast<to = 1>(c)", "GreaterOrEqual", "Greater", "c", "float at = {0.3}"
    ),
    "threshold moved, behind a layer": Case(
        FIXED,
        "m = MatMul(x, w) c = Less(m, at) y = Cast<to = 1>(c)",
        "20",
        "20.01",
        "c",
        f"float at = {{@}}, {WEIGHT}",
    ),
    "ties go to the other index": Case(
        "(float[4,8] x) => (int64[4,1] y)", "y = ArgMax<axis = 1, select_last_index = @>(x)", "0", "1", "y"
    ),
    "rounds halves up": Case(
        FIXED, "@", "y = Round(x)", "a = Add(x, half) y = Floor(a)", "y", "float half = {0.5}"
    ),
    "epsilon dropped": Case(
        ROWS,
        "n = ReduceL2(x, last) @ y = Div(x, d)",
        "d = Max(n, tiny)",
        "d = Identity(n)",
        "d",
        "int64[1] last = {-1}, float tiny = {1e-6}",
    ),
    "epsilon changed": Case(
        ROWS,
        "y = LayerNormalization<epsilon = @>(x, g)",
        "1e-9",
        "1e-12",
        "y",
        "float[8] g = {1, 2, 1, 2, 1, 2, 1, 2}",
    ),
    "padding token changed": Case(
        "(int64[B,S] ids) => (float[B,S] y)",
        "c = Equal(ids, pad) y = Cast<to = 1>(c)",
        "50256",
        "50257",
        "c",
        "int64 pad = {@}",
    ),
    "one row of a table": Case(
        IDS, "y = Gather(rows, ids)", table(None), table(731), "y", "float[1000,2] rows = {@}"
    ),
    "repeated indices overwrite": Case(
        "(float[6] x, int64[4] at, float[4] u) => (float[6] y)",
        "@",
        'y = ScatterElements<reduction = "add">(x, at, u)',
        "g = Gather(x, at) s = Add(g, u) y = ScatterElements(x, at, s)",
        "y",
    ),
    "mask becomes lengths": Case(
        MASKED,
        "@ y = Mul(x, keep)",
        "keep = Cast<to = 1>(attention_mask)",
        f"{SIZE} r = Range(zero, n, at) l = ReduceSum(attention_mask, last) c = Less(r, l) keep = Cast<to = 1>(c)",
        "keep",
        "int64 zero = {0}, int64 at = {1}, int64[1] last = {-1}",
    ),
    "branch added": Case(
        FIXED,
        "@",
        "y = Tanh(x)",
        """m = ReduceMean<keepdims = 0>(x) c = Greater(m, k) y = If(c) <
        then_branch = t () => (float[4,8] a) { a = Tanh(x) }, else_branch = e () => (float[4,8] b) { b = Neg(x) }>""",
        "y",
        "float k = {-9}",
    ),
    "branch taken later": Case(
        FIXED,
        """m = ReduceMean<keepdims = 0>(x) c = Greater(m, k) y = If(c) <
        then_branch = t () => (float[4,8] a) { a = Sin(x) }, else_branch = e () => (float[4,8] b) { b = Neg(x) }>""",
        "20",
        "30",
        "c",
        "float k = {@}",
    ),
    "branch on a mean": branch("m = ReduceMean<keepdims = 0>(x) c = Less(m, k)", constants="float k = {-9}"),
    "branch on a faint signal": branch(
        "m = ReduceL2<keepdims = 0>(x) c = Less(m, k)", constants="float k = {0.001}"
    ),
    "branch on a narrow band": branch(
        "m = ReduceMean<keepdims = 0>(x) l = Greater(m, k) h = Less(m, j) c = And(l, h)",
        constants="float k = {41}, float j = {42}",
    ),
    "branch on two elements": branch(
        "f = Reshape(x, flat) p = Gather(f, i) q = Gather(f, j) "
        "l = Greater(p, k) n = Neg(q) h = Greater(n, k) c = And(l, h)",
        constants="int64[1] flat = {-1}, int64 i = {3}, int64 j = {17}, float k = {25}",
    ),
    "branch on a flag": branch("c = Not(flag)", signature="(float[4,8] x, bool flag) => (float[4,8] y)"),
    "branch on a number": branch(
        "t = ReduceSum<keepdims = 0>(mode) d = Mul(t, three) c = Equal(d, k)",
        signature="(float[4,8] x, int64[3] mode) => (float[4,8] y)",
        constants="int64 three = {3}, int64 k = {3702}",
    ),
    "branch on a size": branch(
        f"{SIZE} c = Greater(n, k)",
        signature="(float[N,8] x) => (float[N,8] y)",
        constants="int64 at = {0}, int64 k = {100}",
    ),
    "branch on NaN": Case(
        FIXED,
        """n = IsNaN(x) f = Cast<to = 1>(n) m = ReduceMax<keepdims = 0>(f) c = Cast<to = 9>(m) y = If(c) <
        then_branch = t () => (float[4,8] a) { a = Where(n, fill, x) },
        else_branch = e () => (float[4,8] b) { b = Tanh(x) }>""",
        "0",
        "1",
        "a",
        "float fill = {@}",
    ),
    "branch in a branch": Case(
        "(float[4,8] x, int64 mode) => (float[4,8] y)",
        NESTED,
        "Sin",
        "Cos",
        "p",
        "int64 one = {1}, float far = {1000}",
    ),
    "tree threshold": forest(values="0.5, 31, 0, 0, 0"),
    "tree leaf": forest(weights="1, 2, 4"),
    "tree leaf, one row at a time": forest("(float[1,8] x) => (float[1,1] y)", weights="1, 2, 4"),
    "tree leaf, behind a projection": Case(
        ROWS,
        "s = MatMul(x, w) y = ai.onnx.ml.TreeEnsembleRegressor @ (s)",
        tree("1.5, -2, 0, 0, 0"),
        tree("1.5, -2, 0, 0, 0", weights="1, 5, 3"),
        "y",
        WEIGHT,
        ML,
    ),
    "tree comparison": forest(mode="LT"),
    "tree's missing values": forest(missing="0, 1, 0, 0, 0"),
    "one category": Case(
        "(string[N,1] x) => (int64[N,1] y)",
        f"y = ai.onnx.ml.LabelEncoder<keys_strings = [{KEYS}], values_int64s = [{'1, ' * 39} @]>(x)",
        "2",
        "3",
        "y",
        opsets=ML,
    ),
    "unknown category": Case(
        "(string[N,1] x) => (int64[N,1] y)",
        'y = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2], default_int64 = @>(x)',
        "-1",
        "0",
        "y",
        opsets=ML,
    ),
    "imputed value": Case(
        ROWS,
        "y = ai.onnx.ml.Imputer<imputed_value_floats = [@], replaced_value_float = nan>(x)",
        "1.0",
        "2.0",
        "y",
        opsets=ML,
    ),
}

# The graphs alone prove these harmless.
PROVED = {
    "Relu after a Sigmoid": Case(ROWS, "s = Sigmoid(x) @", "y = Relu(s)", "y = Identity(s)"),
    "Abs of a square": Case(ROWS, "s = Mul(x, x) @", "y = Abs(s)", "y = Identity(s)"),
    "Clip beyond a Tanh": Case(
        ROWS, "t = Tanh(x) y = Clip(t, low, top)", "6", "3", constants="float low = {-2}, float top = {@}"
    ),
    "Relu as Max": Case(
        ROWS, "a = Add(x, far) @", "y = Relu(a)", "y = Max(a, zero)", "", "float zero = {0}, float far = {9}"
    ),
    "Clip as Min and Max": Case(
        ROWS,
        "@",
        "y = Clip(x, low, top)",
        "m = Max(x, low) y = Min(m, top)",
        "",
        "float low = {-70}, float top = {90}",
    ),
    "mirrored comparison": Case(
        FIXED, "c = @ y = Cast<to = 1>(c)", "Less(x, at)", "Greater(at, x)", "", "float at = {50}"
    ),
    "Slice past a fixed size": Case(
        FIXED, "t = Tanh(x) @", "y = Slice(t, zero, limit, one)", "y = Identity(t)", "", SLICE
    ),
    "times one": Case(ROWS, "t = Tanh(x) @", "y = Mul(t, unit)", "y = Identity(t)", "", "float unit = {1}"),
}

# These are sound too, but it takes the search to see that, or nothing can.
SOUND = {
    "bound moved across a factor": Case(
        ROWS,
        "@",
        "m = Mul(x, two) y = Min(m, top)",
        "m = Min(x, half) y = Mul(m, two)",
        "",
        "float two = {2}, float top = {100}, float half = {50}",
    ),
    "threshold moved across a factor": Case(
        FIXED,
        "@ y = Cast<to = 1>(c)",
        "m = Mul(x, tenth) c = Greater(m, low)",
        "c = Greater(x, high)",
        "",
        "float tenth = {0.1}, float low = {0.7}, float high = {7}",
    ),
    "bound lowered where a Tanh is flat": Case(
        FIXED, "c = Min(x, top) y = Tanh(c)", "50", "30", constants="float top = {@}"
    ),
    "strict comparison between arms that meet": Case(
        FIXED,
        "c = @(x, zero) y = Where(c, x, zero)",
        "Greater",
        "GreaterOrEqual",
        constants="float zero = {0}",
    ),
    "Softmax spelled out": Case(ROWS, "@", "y = Softmax(x)", SOFTMAX, "", "int64[1] last = {-1}"),
    "LogSoftmax spelled out": Case(ROWS, "@", "y = LogSoftmax(x)", "p = Softmax(x) y = Log(p)"),
    "Softplus spelled out": Case(
        ROWS, "@", "y = Softplus(x)", "e = Exp(x) a = Add(e, unit) y = Log(a)", "", "float unit = {1}"
    ),
    "Relu of a difference that is positive": Case(
        ROWS, "a = Abs(x) d = Sub(a, x) @", "y = Relu(d)", "y = Identity(d)"
    ),
    "Relu as Where": Case(
        ROWS, "@", "y = Relu(x)", "c = Greater(x, zero) y = Where(c, x, zero)", "", "float zero = {0}"
    ),
    "equivalent shapes": Case(
        "(float[N,4,2] x) => (float[?,?] y)", "y = Reshape(x, to)", "-1, 8", "0, -1", "", "int64[2] to = {@}"
    ),
}
