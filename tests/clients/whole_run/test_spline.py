import numpy as np

from fedjax_value.clients.regression import design
from fedjax_value.clients.whole_run.spline import Spline
from tests.toys import close


def test_the_plan_and_the_posterior_against_dense_algebra():
    rng = np.random.default_rng(0)
    sizes, solos = rng.integers(5, 50, 5) * 1.0, rng.normal(size=(5, 7))
    solos -= solos.mean(0)
    layout = design(5, 32, rng)
    masks, shapley = layout.masks, layout.weights
    mix = np.vstack([masks * sizes / (masks @ sizes)[:, None], np.full(5, 0.2)])
    cubic = np.linalg.norm((mix @ solos)[:, None] - mix @ solos, axis=2) ** 3
    pin = np.eye(32) - mix @ np.eye(32)[masks[:5].argmax(0)]
    cubic, pooling = pin @ cubic @ pin.T, 0.1 * (1 - (mix**2).sum(1)) / 0.8
    prior = (cubic / cubic[-1, -1] + np.minimum.outer(pooling, pooling))[:-1, :-1]
    prior += 0.003 * np.diag(masks.sum(1) > 1)

    def posterior(rows):
        left = prior - prior[:, rows] @ np.linalg.solve(prior[np.ix_(rows, rows)], prior[rows])
        return shapley @ left @ shapley.T

    spline, known = Spline(sizes, solos @ solos.T, layout), [30]
    for chosen in spline.rows(spline.plan(masks[known], np.inf, 6)):
        free = [row for row in range(5, 30) if row not in known]
        gains = [np.trace(posterior(known) - posterior([*known, row])) for row in free]
        assert chosen == free[np.argmax(gains / (masks[free] @ sizes))]
        known.append(chosen)
    found = spline.uncertainty(masks[known], spline.precision(masks[known]))
    assert len(known) == 7
    close(found, posterior(known), 1e-8)
