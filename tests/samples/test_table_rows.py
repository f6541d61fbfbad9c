import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from fedjax_value.samples.table_rows import linear_influence


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_value_is_the_score_s_derivative_in_the_row_s_weight(classes):
    rng = np.random.default_rng(classes)
    x = rng.normal(size=(90, 3))
    y = (x + rng.normal(size=x.shape))[:, :classes].argmax(1) if classes else x[:, 0] ** 3

    def parts(weights):
        model = LogisticRegression(tol=1e-12, solver="newton-cg") if classes else Ridge()
        # Half the weight is twice the penalty, whose argument is renamed in scikit-learn 1.10.
        model.fit(x[:60], y[:60], sample_weight=weights / 2)
        if not classes:
            return model.predict(x)[:, None], y[:, None], -((model.predict(x) - y)[60:] ** 2).mean()
        fitted, kept = model.predict_proba(x), slice(classes == 2, None)
        return fitted[:, kept], np.eye(classes)[y, kept], fitted[range(90), y][60:].mean()

    fitted, targets, score = parts(np.ones(60))
    halves = [(x[rows], fitted[rows], targets[rows]) for rows in (slice(60), slice(60, None))]
    slopes = [(score - parts(1 - 1e-4 * np.eye(60)[row])[2]) / 1e-4 for row in range(10)]
    np.testing.assert_allclose(linear_influence(*halves, 2, classes > 0)[:10], slopes, 1e-2, 1e-6)
