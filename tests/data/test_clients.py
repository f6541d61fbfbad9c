import jax
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import close, federation, samples


def test_ids_keep_their_type_and_order_through_jit_and_subset():
    ids = (7, "7", 2**63 + 5, "å <b>")
    clients = jax.jit(lambda c: c)(federation([2, 0, 3, 1], ids))
    assert clients.ids == ids and clients.owners.tolist() == [0, 0, 2, 2, 2, 3]
    part = clients.subset(["å <b>", "7", 7])
    assert part.ids == ("å <b>", "7", 7) and part.sizes.tolist() == [1, 0, 2]
    close(part.x, [samples(1, 3)[0], samples(2, 0)[0]])


@pytest.mark.parametrize(
    "datasets, ids, message",
    [
        ([samples(0), samples(0)], None, "every client is empty"),
        ([], None, "every client is empty"),
        ([(np.ones((3, 2)), np.ones(2))], ["a"], "client 'a': x and y differ in length"),
        ([samples(1), (np.ones((1, 9)), [0])], None, "client 1 has shape"),
        ([samples(1)] * 2, [1, 1], "given twice"),
        ([samples(1)] * 2, [1], "2 clients but 1 ids"),
        ([samples(1)], [0.5], "a string or an integer"),
    ],
)
def test_bad_federations(datasets, ids, message):
    with pytest.raises(fv.InputError, match=message):
        fv.Clients.from_arrays(datasets, ids)


def test_an_unknown_id():
    with pytest.raises(fv.InputError, match="no client has the id 'b'"):
        federation([1], ["a"]).subset(["b"])


def test_inputs_of_mixed_types_are_joined_as_numpy_would_and_the_caller_s_are_not_shared():
    parts = [np.arange(6).reshape(3, 2), np.full((2, 2), 0.5), np.ones((1, 2), "f2")]
    clients = fv.Clients.from_arrays(({"a": x, "b": x > 2}, np.zeros(len(x), int)) for x in parts)
    whole = np.concatenate(parts)
    parts[1][:] = 9
    np.testing.assert_array_equal(clients.x["a"], whole.astype("f4"), strict=True)
    np.testing.assert_array_equal(clients.x["b"], whole > 2, strict=True)
