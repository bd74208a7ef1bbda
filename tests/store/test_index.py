"""An index's scores, its defaults, and what it refuses."""

import functools
import json
import shutil
import sys
from unittest import mock

import numpy
import pytest
import torch
from indices import SAMPLES, all_files, build, losses, network, opened, samples, true_sketches
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from sjlt.attribution import (
    Curvature,
    Index,
    SketchStore,
    next_token_losses,
    scores,
    sketch_dataset,
)
from sjlt.attribution._index import defaults
from sjlt.attribution._index import index as index_module
from sjlt.attribution._scoring import spectrum_fit

QUERIES = samples(5, seed=3)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Tests that change it must take a copy."""
    return build(tmp_path_factory.mktemp("built") / "index").path


def assert_scores_close(found, expected, share=1e-3):
    """The damping keeps H's condition near 100, which magnifies float32's rounding as much."""
    assert (found - expected).abs().max() <= share * expected.abs().max()


def test_the_scores_are_those_of_the_definition(tmp_path, device):
    index = build(tmp_path, network(device))
    train = true_sketches(tmp_path, samples())
    queries = true_sketches(tmp_path, QUERIES)
    expected = scores(queries, train, "influence")
    assert_scores_close(index.scores(QUERIES), expected)
    assert_scores_close(index.self_scores(), scores(train, train, "influence").diagonal())

    for options, wanted in [
        ({}, expected.topk(4)),
        ({"largest": False}, expected.topk(4, largest=False)),
        ({"kind": "cosine"}, scores(queries, train, "cosine").topk(4)),
        ({"rows": range(20)}, expected[:, :20].topk(4)),
    ]:
        values, rows = index.search(QUERIES, 4, **options)
        assert torch.equal(rows, wanted.indices)
        assert_scores_close(values, wanted.values)
    assert f"to('{device}')" in repr(index.store)
    assert len(index) == SAMPLES
    assert "rows=40, proj_dim=66, bits=None, curvature_rows=40" in repr(index)

    explanation = index.explain(QUERIES[1], samples()[7])
    assert explanation.score == pytest.approx(
        float(expected[1, 7]), abs=1e-3 * float(expected.abs().max())
    )
    assert list(explanation.layers) == ["0", "2"]


def test_the_parts_work_with_the_other_functions(built):
    index = opened(built)
    loss = functools.partial(losses, index.sketcher._model)
    queries = sketch_dataset(index.sketcher, DataLoader(QUERIES, 8), loss, progress=False)
    found = scores(queries, index.store, "influence", curvature=index.curvature)
    torch.testing.assert_close(found, index.scores(QUERIES))


def test_a_random_loss_gives_as_many_rows_as_asked_for(tmp_path, device):
    model = network(device)
    index = build(tmp_path, model, is_sampled=True, curvature_rows=8000, batch_size=1000)
    assert "curvature_rows=8000" in repr(index)
    assert index.curvature.spectra.sources == SAMPLES

    # The Fisher matrix: each label counts with the probability that the model gives it.
    inputs = torch.stack([x for x, _ in samples()])
    chances = network()(inputs).softmax(1).detach().double()
    fisher = 0
    for label in range(3):
        rows = true_sketches(tmp_path, [(x, torch.tensor(label)) for x in inputs])
        fisher += (rows.T * chances[:, label]) @ rows / SAMPLES
    spectrum = index.curvature.spectra.layers[""]
    directions = spectrum.directions.double()
    found = (directions.T * spectrum.values) @ directions
    # With 40 rows it is over 0.4 away, and the error falls as the root of their number.
    assert (found - fisher).norm() < 0.1 * fisher.norm()


def test_a_sure_model_and_a_generator_of_ones_own_count_as_random(tmp_path):
    sure = network()
    sure[2].bias.data[0] = 30
    assert "curvature_rows=100" in repr(build(tmp_path / "sure", sure, is_sampled=True))

    model = network()
    generator = numpy.random.default_rng(0)

    def noisy(batch):
        return losses(model, (batch[0], torch.tensor(generator.integers(3, size=len(batch[0])))))

    assert "curvature_rows=100" in repr(build(tmp_path / "own", model, curvature_loss=noisy))


def test_many_samples_give_only_as_many_rows_as_asked_for(tmp_path):
    assert "curvature_rows=15" in repr(build(tmp_path, curvature_rows=15))


def test_an_odd_k_and_a_batch_of_one(tmp_path, device):
    index = build(tmp_path, network(device), samples(9), proj_dim=33)
    train, queries = (true_sketches(tmp_path, each, 33) for each in (samples(9), QUERIES))
    assert_scores_close(index.scores(QUERIES), scores(queries, train, "influence"))


def test_few_rows_need_no_matrix_of_k_by_k(tmp_path, device):
    with mock.patch.object(torch.linalg, "eigh", wraps=torch.linalg.eigh) as eigh:
        index = build(tmp_path, network(device), proj_dim=512)
    assert max(len(call.args[0]) for call in eigh.call_args_list) == SAMPLES
    train, queries = (true_sketches(tmp_path, each, 512) for each in (samples(), QUERIES))
    assert_scores_close(index.scores(QUERIES), scores(queries, train, "influence"))


def test_inference_mode_around_each_call(built, tmp_path):
    expected = opened(built).scores(QUERIES)
    model = network()
    with torch.inference_mode():
        index = build(tmp_path, model)
        queries = samples(5, seed=3)
        assert torch.equal(index.scores(queries), expected)
        score = index.explain(queries[1], samples()[7]).score
    assert score == pytest.approx(float(expected[1, 7]), abs=1e-3 * float(expected.abs().max()))


def test_batches_that_only_the_index_makes_may_fail(tmp_path, device):
    """Two in three texts are empty, and the loss takes neither only those nor a single text."""
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).to(device)
    texts = ["" if row % 3 else str(row * 7919).replace("9", "1") for row in range(1, 34)]

    def tolerant(batch):
        ids = torch.tensor([list(map(int, text.ljust(6, "0"))) for text in batch], device=device)
        return (model(ids).sin().sum(2) * (ids > 0)).sum(1)

    def strict(batch):
        if not any(batch) or len(batch) == 1:
            raise RuntimeError("cannot reshape")
        return tolerant(batch)

    indices = [
        build(tmp_path / loss.__name__, model, texts, loss, batch_size=3)
        for loss in (strict, tolerant)
    ]
    assert "curvature_rows=33" in repr(indices[0])
    assert_scores_close(indices[0].scores(texts[:3]), indices[1].scores(texts[:3]))


def test_building_repeats_and_leaves_the_model_and_the_generators_alone(tmp_path):
    model = network()
    state = torch.get_rng_state()
    first = build(tmp_path / "first", model, is_sampled=True)
    assert all(each.grad is None for each in model.parameters())
    torch.set_rng_state(state)
    torch.randint(2**32, ())  # a store's seed
    after = torch.get_rng_state()
    torch.manual_seed(5)
    second = build(tmp_path / "second", is_sampled=True)
    assert torch.equal(first.scores(QUERIES), second.scores(QUERIES))
    other = build(tmp_path / "other", is_sampled=True, seed=1)
    assert not torch.equal(first.scores(QUERIES), other.scores(QUERIES))

    torch.set_rng_state(state)
    with torch.no_grad():
        build(tmp_path / "third", model, is_sampled=True)
    assert torch.equal(torch.get_rng_state(), after)


@pytest.mark.parametrize(
    ("entries", "k", "bits"),
    [
        (1, 1, None),
        (1203, 1203, None),
        (5000, 4096, None),
        (9610, 9216, 4),
        (100_000, 65_536, 4),
        (200_000, 131_072, 2),
        (10**10, 262_144, 1),
    ],
)
def test_the_default_sizes(entries, k, bits):
    assert defaults.proj_dim(entries) == k
    assert defaults.bits(k) == bits


@pytest.mark.parametrize(
    ("options", "shown", "share"),
    [
        ({"proj_dim": 8192}, "bits=4", 0.02),
        ({"proj_dim": 8192, "bits": 1}, "bits=1", 0.05),
        ({"proj_dim": 8192, "dtype": torch.bfloat16}, "dtype='bfloat16', bits=None", 0.02),
    ],
)
def test_other_sizes(tmp_path, device, options, shown, share):
    index = build(tmp_path, network(device), **options)
    assert shown in repr(index.store)
    train, queries = (true_sketches(tmp_path, each, 8192) for each in (samples(), QUERIES))
    assert_scores_close(index.scores(QUERIES), scores(queries, train, "influence"), share)


def test_weak_directions_take_a_byte_for_each_number(tmp_path, device, monkeypatch):
    plain = build(tmp_path / "plain", network(device), proj_dim=8192)
    monkeypatch.setattr(spectrum_fit, "MAX_FLOAT32_NUMBERS", 0)
    small = build(tmp_path / "small", network(device), proj_dim=8192)
    values = small.curvature.spectra.layers[""].values
    strong = int((values > values.sum() / 256).sum())
    assert 0 < strong < len(values)
    size = (small.path / "curvature.safetensors").stat().st_size
    assert size == pytest.approx((len(values) + strong) * 8192, rel=0.05)
    assert_scores_close(small.scores(QUERIES), plain.scores(QUERIES), 0.01)
    small.curvature.save(tmp_path / "again")
    saved, loaded = (
        each.spectra.layers[""] for each in (small.curvature, Curvature.load(tmp_path / "again"))
    )
    assert torch.equal(saved.directions.cpu(), loaded.directions)


def test_a_language_model_with_texts_of_any_length(tmp_path, device):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)).to(device)
    texts = [torch.randint(1, 50, (length,)) for length in [0, 1, *range(2, 12), *range(2, 12)]]
    collate = functools.partial(pad_sequence, batch_first=True)
    tokens = []

    def loss(ids, sample=False):
        ids = ids.to(device)
        tokens.append(ids.numel())
        return next_token_losses(model(ids), ids, attention_mask=ids > 0, sample=sample)

    lengths = [len(text) for text in texts]
    options = {"collate_fn": collate, "lengths": lengths, "max_tokens": 30}
    build(tmp_path, model, texts, loss, is_sampled=True, **options)
    index = Index(tmp_path, model, loss, collate_fn=collate)
    _, rows = index.search(texts[6:], 1)
    assert rows[:, 0].tolist() == list(range(6, 22))
    assert max(tokens) <= 30
    assert not index.self_scores()[:2].any()

    # Two tokens of the query are planted in a text of others.
    shares = index.explain(torch.tensor([7, 8]), torch.tensor([1, 2, 7, 8, 3])).positions()
    assert shares.argmax() == 2


def test_a_forgotten_collate_fn_is_refused(tmp_path):
    build(tmp_path, collate_fn=torch.utils.data.default_collate)
    with pytest.raises(ValueError, match="pass that to Index too"):
        opened(tmp_path)
    build(tmp_path)  # which finds that the rows are the same without it
    assert len(opened(tmp_path)) == SAMPLES


@pytest.mark.skipif(sys.version_info < (3, 11), reason="errors have no notes")
def test_a_failing_loss_is_told_what_it_was_given(built, tmp_path):
    index = opened(built)
    with pytest.raises(IndexError, match=r"dataset\[row\]"):
        index.explain(QUERIES[0], 3)
    with pytest.raises(RuntimeError, match="sketching the queries"):
        index.search(index.store[:2])
    with pytest.raises(ZeroDivisionError, match=r"the samples \[\d+, \d+\]"):
        build(tmp_path, curvature_loss=lambda batch: 1 / 0)
    with pytest.raises(ValueError, match=r"(?s)returned a scalar.*trying curvature_loss\(batch\)"):
        build(tmp_path, curvature_loss=lambda batch: torch.zeros(()))


def test_a_data_set_that_gives_no_batches_is_told_the_fix(tmp_path):
    unequal = [(torch.zeros(length), 0) for length in range(1, 9)]
    with pytest.raises(ValueError, match="If they need padding, pass a collate_fn"):
        build(tmp_path, network(), unequal)
    with pytest.raises(TypeError, match=r"DataLoader\. Pass its \.dataset"):
        build(tmp_path, network(), DataLoader(samples()))
    assert len(build(tmp_path)) == SAMPLES  # the folder is still usable


def test_samples_as_users_hold_them(built):
    index = opened(built, batch_size=2)
    expected = index.scores(QUERIES)
    x, y = map(torch.stack, zip(*QUERIES, strict=True))

    class Series:
        """It is indexed by label, as pandas' is."""

        iloc = None
        __len__ = QUERIES.__len__
        __iter__ = QUERIES.__iter__
        __getitem__ = QUERIES[::-1].__getitem__

    for held in (
        tuple(QUERIES),
        iter(QUERIES),
        zip(x, y, strict=True),
        TensorDataset(x, y),
        Series(),
    ):
        assert torch.equal(index.scores(held), expected)
    with mock.patch.object(index_module, "MAX_QUERY_NUMBERS", 2 * 66):
        torch.testing.assert_close(index.scores(QUERIES), expected)
        assert torch.equal(index.search(QUERIES, 3)[1], expected.topk(3).indices)

    for wrong in ("a text", {"x": x}, DataLoader(QUERIES), 3, torch.tensor(1.0)):
        with pytest.raises(TypeError, match=r"sequence of samples.*\[sample\]"):
            index.search(wrong)
    for wrong in ((x, y), QUERIES[0]):
        with pytest.raises(ValueError, match=r"\[sample\].*zip"):
            index.search(wrong)
    with pytest.raises(ValueError, match="at least one sample"):
        index.search([])


def test_a_collate_fn_that_sorts_the_queries_is_refused(built):
    def collate(batch):
        return torch.utils.data.default_collate(
            sorted(batch, key=lambda each: float(each[0].sum()))
        )

    with pytest.raises(ValueError, match="keep the order"):
        opened(built, collate_fn=collate).search(QUERIES)


def test_a_folder_that_has_moved_opens_on_any_device(built, tmp_path, device):
    expected = opened(built).scores(QUERIES)
    moved = shutil.copytree(built, tmp_path / "moved")
    model = network()
    index = opened(moved, model)
    assert torch.equal(index.scores(QUERIES), expected)
    model.to(device)
    assert_scores_close(index.scores(QUERIES), expected)
    wrapped = opened(moved, torch.compile(network(device), backend="eager"))
    assert_scores_close(wrapped.scores(QUERIES), expected)


def changed_weight():
    model = network()
    model[2].weight.data[1, 2] += 1e-3
    return model


def partly_frozen():
    model = network()
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (changed_weight, "the weights differ in 2.weight"),
        (lambda: network(dtype=torch.bfloat16), "are in float32, not bfloat16"),
        (partly_frozen, "0.weight, 0.bias are trainable, not frozen"),
        (lambda: network().requires_grad_(False), "are trainable, not frozen"),
        (lambda: nn.Sequential(nn.Linear(5, 3)), r"\[7, 5\]"),
    ],
)
def test_another_model_is_refused(built, make_model, message):
    before = all_files(built)
    with pytest.raises(ValueError, match=f"In the index, .*{message}.*Load the checkpoint"):
        opened(built, make_model())
    with pytest.raises(ValueError, match=f"{message}|must have a trainable"):
        build(built, make_model())
    assert all_files(built) == before


def test_a_model_that_goes_on_training_is_refused(built, device):
    model = network(device)
    index = opened(built, model)
    index.search(QUERIES)
    model[0].weight.data[0, 0] += 1e-3
    for use in (index.search, index.scores, lambda each: index.explain(each[0], each[1])):
        with pytest.raises(ValueError, match=r"has changed since.*0\.weight"):
            use(QUERIES)


def test_a_store_that_does_not_fit_is_searched_in_its_files(built):
    expected = opened(built).scores(QUERIES)
    with mock.patch.object(SketchStore, "to", side_effect=MemoryError):
        assert torch.equal(opened(built).scores(QUERIES), expected)

    model = network()

    def loss(batch):
        if ".to(" in repr(index.store):
            raise torch.OutOfMemoryError("the store has taken the room")
        return losses(model, batch)

    index = Index(built, model, loss)
    for _ in range(3):
        assert torch.equal(index.scores(QUERIES), expected)
    assert ".to(" not in repr(index.store)


@pytest.mark.parametrize("name", ["index.json", "factors.safetensors", "curvature.safetensors"])
def test_a_damaged_or_foreign_file_is_an_error(built, tmp_path, name):
    copy = shutil.copytree(built, tmp_path / "copy")
    data = bytearray((copy / name).read_bytes())
    data[-20] ^= 1
    (copy / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} is .*damaged"):
        opened(copy)
    other = build(tmp_path / "other", data=samples(seed=9))
    shutil.copy(other.path / name, copy)
    with pytest.raises(ValueError, match=r"incomplete|factors"):
        opened(copy)
    (copy / name).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=name):
        opened(copy)


def test_a_newer_format_and_other_folders(built, tmp_path):
    with pytest.raises(FileNotFoundError, match="which SketchStore opens"):
        opened(built / "store")
    with pytest.raises(ValueError, match="must be empty or an index"):
        build(built / "store")
    for name in ("curvature.safetensors", "index.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(ValueError, match=r"must be empty|not that of an sjlt index"):
            build(tmp_path)
        assert (tmp_path / name).read_text() == "{}"
    with pytest.raises(ValueError, match="is a file"):
        build(tmp_path / "index.json")
    (tmp_path / "index.json").write_text(json.dumps({"kind": "sjlt index", "format": 2}))
    with pytest.raises(ValueError, match="install a newer sjlt"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"curvature_rows": 0}, "curvature_rows"),
        ({"proj_dim": 0}, "proj_dim"),
        ({"proj_dim": 1.5}, "proj_dim"),
        ({"bits": 3}, "bits"),
        ({"bits": 1, "dtype": torch.float16}, "not both"),
        ({"seed": None}, "seed"),
        ({"curvature_loss": "sampled"}, "curvature_loss must be a function"),
        ({"lengths": [1, 2]}, "lengths"),
        ({"max_tokens": 5}, "needs lengths"),
        ({"num_workers": -1}, "num_workers"),
        ({"data": iter(samples())}, "must have a length"),
        ({"data": "train.txt"}, "a sample for each index, but is a str"),
        ({"data": {"x": torch.ones(4, 5)}}, "a sample for each index, but is a dict"),
    ],
)
def test_bad_arguments_leave_no_folder(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(tmp_path / "index", **options)
    assert not list(tmp_path.iterdir())


def test_a_faulty_curvature_loss_fails_before_the_long_work(tmp_path):
    model = network()
    with pytest.raises(ValueError, match="one"):
        build(tmp_path, model, curvature_loss=lambda batch: losses(model, batch).mean())
    with pytest.raises(ValueError, match="all the samples that were tried hold a NaN"):
        build(tmp_path, model, loss=lambda batch: losses(model, batch) * torch.nan)
    assert not list(tmp_path.iterdir())
    assert len(build(tmp_path, model)) == SAMPLES


def test_lost_checkpoints_are_named_before_any_pass(tmp_path):
    model = network().eval()
    model.gradient_checkpointing = True
    loss = mock.Mock(side_effect=torch.OutOfMemoryError)
    with pytest.warns(match="checkpointing is off"), pytest.raises(torch.OutOfMemoryError):
        build(tmp_path, model, loss=loss)
    assert loss.call_count == 1
