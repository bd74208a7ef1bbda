"""Samples that are taken a field at a time get the digests and outlines that each gets alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset, default_collate

from sjlt.attribution._job.columns import columns_of, gathered
from sjlt.attribution._job.digests import digest_of
from sjlt.attribution._job.outlines import outlines_of

SPECIAL = [0.0, -0.0, 1e-7, 0.1, 3e38, float("nan"), float("-inf")]

# Each makes one field of sample n.
BY_COLUMN = {
    "int": lambda n: n * 2**70 - 5,
    "bool": lambda n: n % 2 == 0,
    "none": lambda n: None,
    "text": lambda n: '"é\\\ud800' * n,
    "vector": lambda n: torch.randn(5),
    "doubles": lambda n: torch.randn(2, 3).double().T,
    "halves": lambda n: torch.full((40,), 60_000.0 - 32 * n).half(),
    "channels last": lambda n: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "ids": lambda n: torch.arange(n, n + 7),
    "mask": lambda n: torch.arange(4) < n,
    "label": lambda n: torch.tensor(n),
    "flag": lambda n: torch.tensor(n > 1),
    "target": lambda n: torch.tensor(SPECIAL[n]),
    "not finite": lambda n: torch.tensor([1.0, SPECIAL[n], SPECIAL[-n]]),
    "with a gradient": lambda n: torch.randn(3, requires_grad=True),
    "empty": lambda n: torch.ones(3, 0),
    "array": lambda n: np.linspace(0, n, 6, dtype="f4").reshape(2, 3).T,
    "big-endian": lambda n: np.arange(n, n + 3, dtype=">f8"),
    "pixels": lambda n: np.full((2, 2), n, "u1"),
    "array of one number": lambda n: np.array(SPECIAL[n]),
    "numpy int": np.int16,
    "numpy float": lambda n: np.float32(SPECIAL[n]),
    "numpy double": lambda n: np.float64(SPECIAL[n]),
}
OTHERS = {
    "float": lambda n: SPECIAL[n],  # by column, unless a tuple holds nothing else
    "bfloat16": lambda n: torch.randn(3).bfloat16(),
    "complex": lambda n: torch.randn(3, dtype=torch.cfloat),
    "sparse": lambda n: torch.eye(2).to_sparse(),
    "large": lambda n: torch.randn(5000),
    "ragged": lambda n: torch.ones(n),
    "ragged array": lambda n: np.ones((2,) * (n % 3)),
    "two dtypes": lambda n: torch.ones(2, dtype=(torch.int32, torch.int64)[n % 2]),
    "two dtypes of arrays": lambda n: np.ones(2, ("f4", "f8")[n % 2]),
    "int or bool": lambda n: (1, True)[n % 2],
    "long double": lambda n: np.longdouble(n),
    "duration": lambda n: np.timedelta64(n, "s"),
    "objects": lambda n: np.array(["a", n], object),
    "masked": lambda n: np.ma.masked_greater(np.arange(4.0), n),
    "nested": lambda n: (n, torch.randn(2)),
    "too many digits": lambda n: 10**5000,
}
CONTAINERS = {
    "bare": lambda fields: fields[0],
    "tuple": tuple,
    "list": list,
    "dict": lambda fields: {f"é{9 + number}": each for number, each in enumerate(fields)},
    "dict by number": lambda fields: dict(enumerate(fields, 9)),
}


def check(columns, samples):
    assert [(parts, "") for parts in columns.digests().tolist()] == list(map(digest_of, samples))
    found = columns.outlines()
    wanted = np.concatenate([outlines_of([sample]) for sample in samples])
    assert np.array_equal(found[["reader", "rest"]], wanted[["reader", "rest"]])
    # A tenth of what resuming allows.
    np.testing.assert_allclose(found["floats"], wanted["floats"], rtol=1e-7, atol=1e-5)


@pytest.mark.parametrize("container", ["bare", "tuple", "dict"])
@pytest.mark.parametrize("field", BY_COLUMN)
def test_each_kind_of_field(field, container):
    samples = [CONTAINERS[container]([BY_COLUMN[field](n), torch.randn(2), n]) for n in range(7)]
    check(columns_of(samples), samples)


def test_tensors_on_a_device(device):
    samples = list(
        zip(torch.randn(5, 3, device=device), torch.arange(5, device=device), strict=True)
    )
    check(columns_of(samples), samples)


@given(
    st.lists(st.sampled_from([*BY_COLUMN]), max_size=17),
    st.lists(st.sampled_from([*OTHERS]), max_size=2),
    st.sampled_from([*CONTAINERS]),
    st.integers(1, 7),
)
def test_any_mixture_of_fields(by_column, others, container, count):
    makers = [OTHERS[name] for name in others] + [BY_COLUMN[name] for name in by_column]
    samples = [CONTAINERS[container]([make(n) for make in makers] or [0.5]) for n in range(count)]
    columns = columns_of(samples)
    if not others and 0 < len(by_column) <= 16 and container != "dict by number":
        assert columns is not None
    if columns is not None:
        check(columns, samples)


@pytest.mark.parametrize(
    "samples",
    [
        [(1, 2), (1,)],
        [{"a": 1}, {"b": 1}],
        [(0.5, 1.5), (0.5, 2.5)],
        [(1,) * 17] * 2,
        [(), ()],
        *(
            [make(n) for n in range(4)]
            for name, make in OTHERS.items()
            if name not in ("float", "nested")
        ),
    ],
    ids=lambda samples: type(samples[0]).__name__,
)
def test_other_samples_are_taken_one_by_one(samples):
    assert columns_of(samples) is None


TENSORS = {
    "vectors": lambda: torch.randn(7, 5),
    "images": lambda: torch.randint(256, (7, 3, 4, 2)).byte(),
    "large": lambda: torch.randn(7, 5000).half(),
    "labels": lambda: torch.arange(7),
    "flags": lambda: torch.arange(7) < 3,
    "targets": lambda: torch.tensor(SPECIAL, dtype=torch.float64),
    "not finite": lambda: torch.tensor([[1.0, each] for each in SPECIAL]),
    "with a gradient": lambda: torch.randn(7, 3, requires_grad=True),
    "empty": lambda: torch.ones(7, 3, 0),
}


@pytest.mark.parametrize("fields", [0, 1, 6])
@pytest.mark.parametrize("kind", TENSORS)
def test_rows_of_tensors_are_gathered_at_once(device, kind, fields):
    names = [kind, *TENSORS][: max(1, fields)]
    tensors = [TENSORS[name]().to(device) for name in names]
    dataset = TensorDataset(*tensors) if fields else tensors[0]
    rows = [5, 0, 6, 5, 2]
    samples = [dataset[row] for row in rows]
    columns, batch = gathered(dataset, rows)
    check(columns, samples)
    wanted = default_collate(samples)
    assert type(batch) is type(wanted)
    torch.testing.assert_close(batch, wanted, rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_other_data_sets_are_read_row_by_row():
    class Flipped(TensorDataset):
        def __getitem__(self, row):
            return (-self.tensors[0][row],)

    x = torch.randn(4, 3)
    others = x.T, x.bfloat16(), x.to_sparse(), torch.nn.Parameter(x)
    for dataset in (Flipped(x), TensorDataset(*[x] * 17), list(x), *others):
        assert gathered(dataset, [0, 1]) is None
