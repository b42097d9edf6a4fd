import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import fastsb
from fastsb import SBClassifier, SBRegressor
from tests.estimators.data import QUICK, classifier, everything, houses, plane, regressor
from tests.helpers import python
from tests.io.test_model_file import rewrite


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("make", [regressor, classifier])
def test_the_attributes_survive(make, path):
    fastsb.save(model := make(), path)
    copy = fastsb.load(path)
    assert (type(copy), copy.get_params()) == (type(model), model.get_params())
    assert vars(copy).keys() == vars(model).keys()
    for name in (name for name in vars(model) if name.endswith("_")):
        assert_array_equal(getattr(copy, name), getattr(model, name), strict=True)


@pytest.mark.full
def test_another_process_predicts_the_same(path):
    fastsb.save(regressor(), path)
    x, _ = houses(50, seed=1)
    x.to_parquet(path.with_name("x"))
    code = "print(fastsb.load('model').predict_interval(pandas.read_parquet('x')).tolist())"
    shown = python("-c", f"import fastsb, pandas; {code}", cwd=path.parent).stdout
    assert json.loads(shown) == regressor().predict_interval(x).tolist()


@pytest.mark.parametrize("kind", ["regressor", "classifier"])
def test_format_2_still_opens(kind):
    folder = Path(__file__).parent / "format-2"
    model, (x, _) = fastsb.load(folder / f"{kind}.fastsb"), houses(6, seed=1)
    assert_allclose(everything(model, x), np.loadtxt(folder / f"{kind}.txt"), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields["ensembles"][0].update(width=10**6), "must be"),
        (lambda fields: fields["columns"].pop(), "must be"),
        (lambda fields: fields.update(type="Popen"), "Popen"),
    ],
)
def test_a_header_that_does_not_fit(path, change, message):
    fastsb.save(regressor(), path)
    rewrite(path, lambda header: change(header["model"]))
    with pytest.raises(ValueError, match=f"cannot be loaded .*{message}"):
        fastsb.load(path)


@pytest.mark.parametrize("write", [fastsb.save, fastsb.export_onnx])
def test_only_a_fitted_estimator_is_written(write, path):
    with pytest.raises(NotFittedError):
        write(SBRegressor(), path)
    with pytest.raises(TypeError, match="or an SBClassifier, got dict"):
        write({}, path)
    assert not path.exists()


@pytest.mark.full
def test_onnx_takes_the_tables_columns(path):
    fastsb.export_onnx(regressor(), path)
    session, (x, _) = onnxruntime.InferenceSession(path), houses(70, seed=1)
    x.loc[3, "city"] = "Oslo"
    days = (x.sold - pd.Timestamp(0)).dt.days.astype(float)
    feed = x.assign(sold=days, garden=x.garden.astype(str)).drop(columns="id")
    outputs = ["mean", "std", "model_std", "noise_std", "lower", "upper"]
    for rows in (1, 70):
        found = session.run(outputs, {name: v.to_numpy()[:rows] for name, v in feed.items()})
        assert_allclose(np.column_stack(found), everything(regressor(), x[:rows]), atol=0.02)


@pytest.mark.full
def test_onnx_takes_a_matrix(path):
    x, y = plane(60)
    x[:, 2], x[0, 1] = 1, np.nan
    model = SBClassifier(**QUICK).fit(x, np.where(y > 0, "up", "down"))
    fastsb.export_onnx(model, path)
    session = onnxruntime.InferenceSession(path)
    assert_allclose(
        np.column_stack(session.run(None, {"input": x})), everything(model, x), atol=1e-5
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["down", "up"]
