"""Real exports of scikit-learn, XGBoost and LightGBM, against onnxruntime: on every target, and compiled."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, linear_model, pipeline, preprocessing, svm

import onnx_prism
from prism_passes.targets.files import shipped_names

pytestmark = pytest.mark.filterwarnings("ignore")
X, THREE = datasets.make_classification(120, 4, n_informative=3, n_redundant=0, n_classes=3, random_state=0)
X, TWO, AMOUNT = X.astype("f4"), (THREE == 1).astype(int), X[:, 0] * 2 + THREE
CLASSIFIERS = {
    "forest": lambda: ensemble.RandomForestClassifier(5, max_depth=4, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=4, random_state=0),
    "logistic": lambda: pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    "linear svm": svm.LinearSVC,
    "svm": svm.SVC,
    "svm with probabilities": lambda: svm.SVC(kernel="poly", probability=True, random_state=0),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=4),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=4, verbose=-1),
}
REGRESSORS = {
    "forest": lambda: ensemble.RandomForestRegressor(4, random_state=0),
    "ridge": linear_model.Ridge,
    "svm": svm.SVR,
    "xgboost": lambda: xgboost.XGBRegressor(n_estimators=4),
    "lightgbm": lambda: lightgbm.LGBMRegressor(n_estimators=4, verbose=-1),
}
CASES = {
    **{f"{name}, {len(set(y))} classes": (make, y) for name, make in CLASSIFIERS.items() for y in (TWO, THREE)},
    **{f"{name}, amounts": (make, AMOUNT) for name, make in REGRESSORS.items()},
}
TARGETS = [name for name in shipped_names() if name != "coreml-neuralnetwork"]
"""That one can neither compare nor exponentiate."""


def exported(estimator, y):
    estimator.fit(X, y)
    convert = {"xgboost": onnxmltools.convert_xgboost, "lightgbm": onnxmltools.convert_lightgbm}
    if converter := convert.get(type(estimator).__module__.partition(".")[0]):
        return converter(estimator, initial_types=[("X", FloatTensorType([None, 4]))])
    return to_onnx(estimator, X[:1], target_opset={"": 17, "ai.onnx.ml": 3})


@pytest.mark.parametrize("name", CASES)
def test_it_reaches_every_target_and_compiles(name):
    make, y = CASES[name]
    model, checked = exported(make(), y), {"verify": True, "inputs": {"X": X[:40] + np.float32(0.01)}}
    for target in TARGETS:
        onnx_prism.decompose(model, target=target, input_shapes={"X": (40, 4)}, **checked)
    onnx_prism.compile(model, **checked)


def test_labels_that_are_strings_can_be_left_out():
    model = exported(linear_model.LogisticRegression(), np.array(["a", "b", "c"])[THREE])
    onnx_prism.decompose(model, target="core", verify=True)
    result = onnx_prism.decompose(model, target="tensorrt", outputs=["output_probability"], verify=True)
    assert {node.domain for node in result.graph.node} == {""}
