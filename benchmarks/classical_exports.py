"""Fits small scikit-learn, XGBoost and LightGBM models, and exports each as its converter does by default.

    ENV/bin/python benchmarks/classical_exports.py FOLDER

ENV needs skl2onnx, onnxmltools, xgboost, lightgbm and pandas, and not onnxcheck. Each model gets a folder with
model.onnx and real inputs. `classical.py` runs onnxcheck on them.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType as BoosterInput
from skl2onnx.common import data_types
from sklearn import (
    calibration,
    compose,
    datasets,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

ROWS, FEATURES, FED_ROWS = 600, 8, 200
WORDS = np.array(["pear", "apple", "quince", "fig"])

rng = np.random.default_rng(0)
X, CLASSES = datasets.make_classification(ROWS, FEATURES, n_informative=6, n_classes=4, random_state=0)
X = X.astype(np.float32)
GAPPY = np.where(rng.random(X.shape) < 0.1, np.nan, X)
NUMBERS = X @ rng.normal(size=FEATURES) + np.sin(3 * X[:, 0])
LABELS = {
    "binary": CLASSES % 2,
    "binary-3-7": np.array([3, 7])[CLASSES % 2],
    "binary-words": WORDS[CLASSES % 2],
    "multi": CLASSES,
    "multi-words": WORDS[CLASSES],
}
CLASSIFIERS = {
    "tree": lambda: tree.DecisionTreeClassifier(max_depth=6),
    "forest": lambda: ensemble.RandomForestClassifier(30),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=30),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=20),
    "logistic": linear_model.LogisticRegression,
    "linear-svc": svm.LinearSVC,
    "svc": svm.SVC,
    "svc-probability": lambda: svm.SVC(probability=True),
}
OTHER_CLASSIFIERS = {
    "extra-trees": lambda: ensemble.ExtraTreesClassifier(10),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=5),
    "ridge": linear_model.RidgeClassifier,
    "sgd": lambda: linear_model.SGDClassifier(loss="log_loss"),
    "svc-poly": lambda: svm.SVC(kernel="poly", coef0=1),
    "svc-sigmoid": lambda: svm.NuSVC(kernel="sigmoid"),
    "svc-linear": lambda: svm.SVC(kernel="linear", probability=True),
    "bayes": naive_bayes.GaussianNB,
    "neighbours": neighbors.KNeighborsClassifier,
    "mlp": lambda: neural_network.MLPClassifier(16),
    "one-vs-rest": lambda: multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
    "calibrated": lambda: calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
}
REGRESSORS = {
    "tree": lambda: tree.DecisionTreeRegressor(max_depth=6),
    "forest": lambda: ensemble.RandomForestRegressor(30),
    "boosting": ensemble.GradientBoostingRegressor,
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(max_iter=20),
    "linear": linear_model.LinearRegression,
    "svr": svm.SVR,
    "linear-svr": svm.LinearSVR,
    "one-class-svm": svm.OneClassSVM,
    "isolation": lambda: ensemble.IsolationForest(n_estimators=3),
}


def from_sklearn(estimator, x, y, **options):
    estimator.fit(x, y)
    opsets = {"": 18, "ai.onnx.ml": 3}
    proto = skl2onnx.to_onnx(estimator, x[:1], options=options or None, target_opset=opsets)
    if isinstance(x, pd.DataFrame):
        columns = {name: x[[name]].to_numpy()[:FED_ROWS] for name in x}
        return proto, {name: v.astype(str) if v.dtype == object else v for name, v in columns.items()}
    return proto, {"X": x[:FED_ROWS]}


def from_booster(estimator, x, y, fit=None, **options):
    estimator.fit(x, y, **fit or {})
    is_xgboost = isinstance(estimator, xgboost.XGBModel)
    convert = onnxmltools.convert_xgboost if is_xgboost else onnxmltools.convert_lightgbm
    return convert(estimator, initial_types=[("X", BoosterInput([None, x.shape[1]]))], **options), {
        "X": x[:FED_ROWS]
    }


def from_dictionaries():
    rows = [{f"f{k}": float(v) for k, v in enumerate(row) if v > -1} for row in X]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.LogisticRegression())
    kind = data_types.DictionaryType(data_types.StringTensorType([1]), data_types.FloatTensorType([1]))
    proto = skl2onnx.convert_sklearn(pipeline.fit(rows, CLASSES), initial_types=[("X", kind)])
    return proto, {f"X/{key}": np.float32(value) for key, value in rows[0].items()}


def table_pipeline(last):
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = [
        ("numbers", numbers, ["a", "b"]),
        ("one_hot", preprocessing.OneHotEncoder(handle_unknown="ignore"), ["fruit", "count"]),
        ("ordinal", preprocessing.OrdinalEncoder(), ["fruit"]),
        ("range", preprocessing.MinMaxScaler(), ["c"]),
    ]
    return make_pipeline(compose.ColumnTransformer(columns), last)


def sklearn_exports():
    without_zipmap = partial(from_sklearn, zipmap=False)
    for name, make in CLASSIFIERS.items():
        for kind, y in LABELS.items():
            yield f"{name}-{kind}", from_sklearn, make(), X, y
    for name, make in OTHER_CLASSIFIERS.items():
        for kind in ("binary", "multi-words"):
            yield f"{name}-{kind}", from_sklearn, make(), X, LABELS[kind]
    for name in ("forest", "boosting", "logistic"):
        for kind in ("binary", "multi-words"):
            arguments = CLASSIFIERS[name](), X, LABELS[kind]
            yield f"{name}-{kind}-no-zipmap", without_zipmap, *arguments
            if name != "forest":
                yield f"{name}-{kind}-raw", partial(from_sklearn, raw_scores=True), *arguments
    for name, make in REGRESSORS.items():
        yield f"{name}-regressor", from_sklearn, make(), X, NUMBERS
    yield "forest-two-targets", from_sklearn, REGRESSORS["forest"](), X, np.c_[NUMBERS, X[:, 0]]
    yield "forest-missing", from_sklearn, CLASSIFIERS["forest"](), GAPPY, CLASSES
    yield "forest-500-trees", from_sklearn, ensemble.RandomForestClassifier(500), X, CLASSES
    # With its ZipMap, which takes only float32, this export is not valid.
    yield "logistic-float64", without_zipmap, linear_model.LogisticRegression(), X.astype(float), CLASSES
    yield "dictionaries", from_dictionaries


def pipeline_exports():
    table = pd.DataFrame({"a": GAPPY[:, 0], "b": GAPPY[:, 1], "c": X[:, 2]})
    table["fruit"] = pd.Series(WORDS[rng.integers(4, size=ROWS)], dtype=object)
    table["count"] = rng.integers(5, size=ROWS)
    for name in ("forest", "logistic", "svc-probability"):
        yield f"table-{name}", from_sklearn, table_pipeline(CLASSIFIERS[name]()), table, LABELS["multi-words"]
    steps = {
        "normalizer": preprocessing.Normalizer(),
        "max-normalizer": preprocessing.Normalizer("max"),
        "binarizer": preprocessing.Binarizer(threshold=0.3),
        "robust": preprocessing.RobustScaler(),
        "bins": preprocessing.KBinsDiscretizer(4, encode="onehot-dense"),
        "selection": feature_selection.SelectKBest(k=3),
        "pca": decomposition.PCA(4),
    }
    for name, step in steps.items():
        yield f"{name}-forest", from_sklearn, make_pipeline(step, CLASSIFIERS["forest"]()), X, CLASSES


def xgboost_exports():
    for kind in ("binary", "multi"):  # XGBoost takes no other labels
        yield kind, from_booster, xgboost.XGBClassifier(n_estimators=40), GAPPY, LABELS[kind]
        yield f"forest-{kind}", from_booster, xgboost.XGBRFClassifier(n_estimators=10), X, LABELS[kind]
    yield "rare-class", from_booster, xgboost.XGBClassifier(n_estimators=10), X, (CLASSES == 0).astype(int)
    yield "regressor", from_booster, xgboost.XGBRegressor(n_estimators=300), GAPPY, NUMBERS
    yield "poisson", from_booster, xgboost.XGBRegressor(objective="count:poisson"), X, CLASSES


def lightgbm_exports():
    def classifier(**settings):
        return lightgbm.LGBMClassifier(n_estimators=40, verbose=-1, **settings)

    for kind, y in LABELS.items():
        yield kind, from_booster, classifier(), GAPPY, y
    yield "no-zipmap", partial(from_booster, zipmap=False), classifier(), X, CLASSES
    forest = classifier(boosting_type="rf", subsample=0.7, subsample_freq=1)
    yield "forest", from_booster, forest, X, LABELS["binary"]
    coded = np.c_[X, 3 * CLASSES + rng.integers(5, size=ROWS)].astype(np.float32)
    yield "categories", from_booster, classifier(), coded, CLASSES, {"categorical_feature": [FEATURES]}
    yield "regressor", from_booster, lightgbm.LGBMRegressor(n_estimators=300, verbose=-1), GAPPY, NUMBERS


def main(parent):
    warnings.simplefilter("ignore")
    np.random.seed(0)
    for family in (sklearn_exports, pipeline_exports, xgboost_exports, lightgbm_exports):
        for name, export, *arguments in family():
            folder = parent / f"{family.__name__.removesuffix('_exports')}-{name}"
            try:
                proto, feeds = export(*arguments)
            except Exception as error:  # converters lag behind their libraries
                print(f"{folder.name} cannot be exported: {str(error).strip()[:100]!r}")
                continue
            folder.mkdir(parents=True, exist_ok=True)
            onnx.save(proto, folder / "model.onnx")
            np.savez(folder / "inputs.npz", **feeds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
