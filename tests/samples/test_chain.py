import numpy as np

import fedjax_value as fv
from tests.toys import close


def test_it_keeps_the_top_singular_directions_and_moves_when_full():
    rng, space = np.random.default_rng(0), fv.Subspace.empty(4, 12)
    for strength in (1, 1, 100):
        vectors = np.linalg.qr(rng.normal(size=(12, 3)))[0].T
        weights, old = strength * np.array([3.0, -2, 1]), np.asarray(space.basis)
        stacked = np.vstack(
            [np.asarray(space.strengths)[:, None] * old, weights[:, None] * vectors]
        )
        space, turn, coordinates = space.absorb(vectors, weights, memory=1)
        _, singular, top = np.linalg.svd(stacked)
        top, basis = top[:4][singular[:4] > 1e-6], np.asarray(space.basis)
        close([basis.T @ basis, space.strengths], [top.T @ top, singular[:4]], 1e-4)
        close([turn, coordinates], [basis @ old.T, basis @ vectors.T])
    close(np.linalg.norm(coordinates, axis=0), np.ones(3), 1e-3)


def test_vectors_can_be_given_as_a_rotation_of_more():
    rng = np.random.default_rng(0)
    basis, rotation = (np.linalg.qr(rng.normal(size=shape))[0].T for shape in [(12, 5), (5, 3)])
    weights, old = np.array([3.0, -2, 1]), np.eye(12)[:4]
    space = fv.Subspace(old, np.array([4, 2.5, 0.5, 0.1]))
    space, turn, coordinates = space.absorb(basis, weights, memory=1, rotation=rotation)
    stacked = np.vstack([np.diag([4, 2.5, 0.5, 0.1]) @ old, np.diag(weights) @ rotation @ basis])
    _, singular, top = np.linalg.svd(stacked)
    new = np.asarray(space.basis)
    close([new.T @ new, space.strengths], [top[:4].T @ top[:4], singular[:4]], 1e-4)
    close([turn, coordinates], [new @ old.T, new @ (rotation @ basis).T], 1e-4)


def test_the_chain_against_explicit_products():
    rng = np.random.default_rng(0)
    cores, g = 0.3 * rng.normal(size=(3, 4, 4)), rng.normal(size=(3, 4))
    a, b, c = np.eye(4) + cores
    expected = [g[0] @ a + g[1] @ b @ a + g[2] @ c @ b @ a, g[1] @ b + g[2] @ c @ b, g[2] @ c]
    close(fv.ripple_chain(cores, g), expected)
