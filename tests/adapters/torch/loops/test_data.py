"""Bugs in what a loop feeds its model, each with its mended twin, and the loops that look alike."""

import copy
import random
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import manual_seed, nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
)

from pytest_modelhealth import Allow, examine, record
from tests.support.loops import named

KINDS = ["repeated-data", "lost-samples", "wrong-labels", "data-leak"]
VOCABULARY = 30
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def table(rows=128, seed=1):
    source = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 8, generator=source)
    return x, (x @ torch.randn(8, 4, generator=source)).argmax(1)


def network(inputs=8, outputs=4, dropout=0.0):
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, outputs)
    )


def fit(batches, model=None, loss=F.cross_entropy):
    """`batches(model)` may evaluate between the batches that it yields."""
    model = model or network()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(model) if callable(batches) else batches:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model


def evaluate(model, *batches):
    model.eval()
    with torch.no_grad():
        for x in batches:
            model(x)  # the evaluation
    model.train()


def epochs(loader, count=3):
    for _ in range(count):
        yield from loader  # the epoch


def shuffled(x, y, count=3, size=32):
    for _ in range(count):
        for rows in torch.randperm(len(x)).split(size):
            yield x[rows], y[rows]


def run(train, steps=12, **options):
    health = examine(train=train, steps=steps, **options)
    assert not set(KINDS) & set(health.skipped)
    return health


def said(results):
    return [one for one in results if one.kind in KINDS]


FAULTS, HEALTHY = [], []


def fault(kind, words, line):
    def register(train):
        FAULTS.append(pytest.param(train, kind, words, line, id=train.__name__))
        return train

    return register


def healthy(note=None):
    def register(train):
        HEALTHY.append(pytest.param(train, note, id=train.__name__))
        return train

    return register


@fault("repeated-data", "seeded again", "manual_seed(0 if")
def a_seed_before_each_shuffle(bug):
    def batches(_):
        for epoch in range(3):
            manual_seed(0 if bug else epoch)
            yield from DataLoader(TensorDataset(*table()), 32, shuffle=True)

    fit(batches)


@fault("repeated-data", "seeded again", "np.random.seed")
def a_seed_in_the_augmentation(bug):
    def noisy(x, step):
        np.random.seed(3 if bug else step)
        return x + torch.from_numpy(np.random.randn(*x.shape)).float()

    fit((noisy(x, step), y) for step, (x, y) in enumerate(shuffled(*table())))


@fault("repeated-data", "seeded again", "random.seed")
def a_validation_that_seeds_the_shuffle(bug):
    def batches(model, x, y):
        for _ in range(3):
            for rows in torch.tensor(random.sample(range(128), 128)).split(32):
                yield x[rows], y[rows]
            state = random.getstate()
            random.seed(5)
            evaluate(model, table(seed=2)[0] + random.random())
            if not bug:
                random.setstate(state)

    fit(lambda model: batches(model, *table()))


@fault("repeated-data", "seeded again", "torch.manual_seed(7)")
def a_preview_that_seeds_the_dropout(bug):
    def batches(model):
        for step in range(12):
            yield table(32, step)
            with torch.random.fork_rng(enabled=not bug):
                torch.manual_seed(7)
                evaluate(model, torch.randn(4, 8))

    fit(batches, network(dropout=0.1))


def without_set_epoch(bug, **options):
    data = TensorDataset(*table())
    sampler = DistributedSampler(data, num_replicas=2, rank=0)
    loader = DataLoader(data, 16, sampler=sampler, **options)

    def batches(_):
        for epoch in range(3):
            if not bug:
                sampler.set_epoch(epoch)
            yield from loader

    fit(batches)


@fault("repeated-data", "DataLoader shuffles", "yield from loader")
def a_distributed_sampler_with_no_set_epoch(bug):
    without_set_epoch(bug)


@fault("repeated-data", "DataLoader shuffles", "yield from loader")
def persistent_workers_with_no_set_epoch(bug):
    without_set_epoch(bug, num_workers=1, persistent_workers=True)


@fault("repeated-data", "DataLoader shuffles", "yield from DataLoader")
def a_loader_that_is_rebuilt_with_one_seed(bug):
    def batches(_, data=TensorDataset(*table())):  # noqa: B008
        for epoch in range(3):
            generator = torch.Generator().manual_seed(0 if bug else epoch)
            yield from DataLoader(data, 32, shuffle=True, generator=generator)

    fit(batches)


def by_hand(parts):
    (x, y), model = table(), network()
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        for rows in parts(epoch):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()


@fault("repeated-data", "shuffled again", "torch.randperm(128, generator")
def a_private_generator_for_each_epoch(bug):
    def parts(epoch):
        generator = torch.Generator().manual_seed(0 if bug else epoch)
        return torch.randperm(128, generator=generator).split(32)

    by_hand(parts)


@fault("repeated-data", "shuffled again", "default_rng(0 if")
def a_numpy_generator_for_each_epoch(bug):
    by_hand(lambda epoch: np.split(np.random.default_rng(0 if bug else epoch).permutation(128), 4))


@fault("repeated-data", "its first batch", "next(iter(")
def an_iterator_for_each_step(bug):
    loader = DataLoader(TensorDataset(*table()), 32, shuffle=not bug)
    fit(next(iter(loader)) for _ in range(12))


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, x, index):
        for _ in range(1 + index % 5):  # as samples of different sizes draw
            shift = self.generator.random()
        return x + shift


class Augmented(Dataset):
    def __init__(self, generator):
        self.x, self.y = table()
        self.transforms = [Noise(generator)]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.transforms[0](self.x[index], index), self.y[index]


def own_generator(_):
    info = get_worker_info()
    info.dataset.transforms[0].generator = np.random.default_rng(info.seed)


@fault("repeated-data", "all draw the same random numbers", "def __getitem__")
def workers_with_copies_of_a_generator(bug):
    data, start = Augmented(np.random.default_rng(0)), None if bug else own_generator
    fit(DataLoader(data, 32, shuffle=True, num_workers=2, worker_init_fn=start))


@fault("repeated-data", "numbers in each epoch", "yield from loader")
def workers_seeded_by_their_id(bug):
    def start(worker):
        np.random.seed(worker if bug else get_worker_info().seed % 2**32)

    fit(epochs(DataLoader(Augmented(np.random), 32, num_workers=2, worker_init_fn=start), 2))


class Stream(IterableDataset):
    def __init__(self, is_shared):
        self.is_shared, self.order = is_shared, random.Random(0)

    def __iter__(self):
        info, (x, y) = get_worker_info(), table()
        rows = self.order.sample(range(len(x)), len(x))
        rows = rows[info.id :: info.num_workers] if self.is_shared else rows
        return ((x[row], y[row]) for row in rows)


@fault("repeated-data", "yield the same batches", "def __iter__")
def a_stream_that_is_not_shared_out(bug):
    fit(DataLoader(Stream(is_shared=not bug), 16, num_workers=2))


def resumed(batches, first, skipped):
    def part(start, count, weights=None):
        model, data = network(), batches()
        model.load_state_dict(weights or model.state_dict())
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in islice(epochs(data), start, start + count):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return copy.deepcopy(model.state_dict())

    part(skipped, 3, part(0, first))


@fault("repeated-data", "resumed run", "model(x)")
def a_resume_that_starts_the_epoch_again(bug):
    resumed(lambda: DataLoader(TensorDataset(*table()), 16), 3, 0 if bug else 3)


@fault("lost-samples", "given 16 samples", "def collate")
def a_collate_that_returns_in_its_loop(bug):
    def collate(samples):
        kept = samples[:1] if bug else samples
        return torch.tensor([one["x"] for one in kept]), torch.tensor([one["y"] for one in kept])

    data = [{"x": x.tolist(), "y": int(y)} for x, y in zip(*table(), strict=True)]
    fit(DataLoader(data, 16, collate_fn=collate))


@fault("lost-samples", "32 rows of each batch", "model(x)")
def a_buffer_that_every_sample_shares(bug):
    class Buffered(TensorDataset):
        buffer = torch.empty(8)

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return self.buffer.copy_(x) if bug else x, y

    fit(DataLoader(Buffered(*table()), 32))


def texts(step, length=12):
    return torch.randint(1, VOCABULARY, (8, length), generator=torch.Generator().manual_seed(step))


class Writer(nn.Module):
    def __init__(self, *, both_ways=False, batch_first=True):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.rnn = nn.GRU(16, 16, batch_first=batch_first, bidirectional=both_ways)
        self.heads = nn.ModuleList(nn.Linear(16 + 16 * both_ways, VOCABULARY) for _ in "12")

    def forward(self, tokens, mask=None, labels=None):
        states = self.rnn(self.embed(tokens))[0]
        scores = [head(states) for head in self.heads]
        return scores if labels is None else (token_loss(scores[0][:, :-1], labels[:, 1:]), *scores)


def token_loss(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), label_smoothing=0.1)


def write(loss, **options):
    model = Writer(**options)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss(model, texts(step)).backward()
        optimizer.step()


@fault("wrong-labels", "the token after the next", "F.cross_entropy")
def labels_shifted_for_a_model_that_shifts(bug):
    write(lambda model, ids: model(ids[:, :-1], labels=ids[:, 1:] if bug else ids[:, :-1])[0])


@fault("wrong-labels", "the token after the next", "F.cross_entropy")
def shifted_twice_with_time_first(bug):
    by = 2 if bug else 1
    write(lambda model, ids: token_loss(model(ids.T[:-by])[0], ids.T[by:]), batch_first=False)


@fault("wrong-labels", "are padding", "F.cross_entropy")
def padding_in_the_loss(bug):
    def loss(model, ids):
        real = torch.arange(12) < torch.arange(5, 13)[:, None]
        return model(ids * real, real, labels=ids.where(real, 0 if bug else -100))[0]

    write(loss)


@fault("wrong-labels", "another label in the next epoch", "loss(model(x), y)")
def inputs_and_labels_shuffled_apart(bug):
    def batches(x, y):
        for _ in range(3):
            order = torch.randperm(len(x))
            yield from zip(x[order].split(32), (y if bug else y[order]).split(32), strict=True)

    fit(batches(*table()))


@fault("data-leak", "its own token", "F.cross_entropy")
def labels_that_are_not_shifted(bug):
    write(lambda model, ids: token_loss(model(ids)[0][:, :-1], ids[:, :-1] if bug else ids[:, 1:]))


@fault("data-leak", "the token before it", "F.cross_entropy")
def labels_shifted_the_wrong_way(bug):
    def loss(model, ids):
        early, late = ids[:, :-1], ids[:, 1:]
        return token_loss(model(late if bug else early)[0], early if bug else late)

    write(loss)


@fault("data-leak", "its own token", "F.cross_entropy")
def masks_that_never_reach_the_input(bug):
    def loss(model, ids):
        hidden = torch.rand(ids.shape) < 0.4
        return token_loss(model(ids if bug else ids * ~hidden)[0], ids.where(hidden, -100))

    write(loss, both_ways=True)


@fault("data-leak", "as feature 2", "model(x)")
def a_standardised_label_among_the_features(bug):
    x, y = table()
    if bug:
        x[:, 2] = (y - y.float().mean()) / y.float().std()
    fit(shuffled(x, y))


@fault("data-leak", "as feature 7", "model(x)")
def a_window_that_includes_its_target(bug):
    windows = torch.randn(200).cumsum(0).div(10).unfold(0, 9, 1)
    x = windows[:, 1:] if bug else windows[:, :-1]
    fit(shuffled(x, windows[:, -1:]), network(outputs=1), F.mse_loss)


@fault("data-leak", "of the 64 samples", "# the evaluation")
def a_split_that_is_made_before_and_after_a_shuffle(bug):
    x, y = table(192)
    order = torch.randperm(192)

    def batches(model):
        for _ in range(3):
            yield from shuffled(x[order[:128]], y[order[:128]], 1)
            evaluate(model, x[128:] if bug else x[order[128:]])

    fit(batches)


@fault("data-leak", "of the 128 samples", "in validation")
def subsets_that_overlap(bug):
    data = Subset(TensorDataset(*table(1024)), range(512, 1024))
    training = DataLoader(Subset(data, range(416 if bug else 384)), 16, shuffle=True)
    validation = DataLoader(Subset(data, range(384, 512)), 16)

    def batches(model):
        for batch in training:
            yield batch
            evaluate(model, *(x for x, _ in validation))

    fit(lambda model: islice(batches(model), 3))


@pytest.mark.parametrize(("train", "kind", "words", "line"), FAULTS)
def test_a_fault_is_named_with_its_line_and_its_twin_is_quiet(train, kind, words, line):
    (finding,) = said(run(lambda: train(True)).findings)
    assert (finding.kind, finding.layer) == (kind, "data")
    assert words in finding.message
    assert line in finding.source
    twin = run(lambda: train(False))
    assert said([*twin.findings, *twin.notes]) == []


@healthy()
def one_batch_for_ever():
    fit([table(32)] * 12, network(dropout=0.1))


@healthy()
def a_full_batch_from_a_loader():
    loader = DataLoader(TensorDataset(*table()), 128)
    fit(next(iter(loader)) for _ in range(12))


@healthy("its first batch")
def a_loop_that_stops_after_one_batch():
    loader = DataLoader(TensorDataset(*table()), 32)
    fit(batch for _ in range(12) for batch in islice(loader, 1))


@healthy()
def an_unshuffled_loader_under_one_seed():
    def batches(_):
        for _ in range(3):
            manual_seed(0)
            yield from DataLoader(TensorDataset(*table()), 32)

    fit(batches)


@healthy()
def a_fixed_order_that_is_not_sorted():
    fit(epochs(DataLoader(TensorDataset(*table()), 32, sampler=torch.randperm(128).tolist())))


@healthy()
def one_shuffle_before_all_epochs():
    order = torch.randperm(128)
    by_hand(lambda _: order.split(32))


@healthy()
def a_curriculum_that_is_sorted_in_each_epoch():
    difficulty = torch.randperm(128)
    by_hand(lambda _: difficulty.argsort().split(32))


@healthy()
def a_look_at_the_first_batch():
    data = TensorDataset(*table())
    loader = DataLoader(data, 8, sampler=DistributedSampler(data, num_replicas=1, rank=0))
    next(iter(loader))
    fit(loader)


@healthy()
def a_seeded_preview_in_a_loop_that_draws_nothing():
    def batches(model):
        for _ in range(3):
            yield from (table(32, step) for step in range(4))
            manual_seed(0)
            evaluate(model, torch.randn(4, 8))
            torch.rand(1)

    fit(batches)


class Seeded(Augmented):
    def __getitem__(self, index):
        np.random.seed(index)
        return super().__getitem__(index)


@healthy()
def a_seed_for_each_sample():
    fit(epochs(DataLoader(Seeded(np.random), 128), 4))


@healthy()
def a_seed_for_each_sample_in_workers():
    fit(epochs(DataLoader(Seeded(np.random), 32, num_workers=2), 2))


@healthy()
def a_validation_whose_workers_draw_alike():
    validation = DataLoader(Augmented(random.Random(0)), 64, num_workers=2)

    def batches(model):
        next(iter(validation))
        for step in range(3):
            yield table(32, step + 2)
            evaluate(model, *(x for x, _ in validation))

    fit(batches)


@healthy()
def several_trainings_under_one_seed():
    data = TensorDataset(*table())
    for _ in range(3):
        manual_seed(0)
        fit(DataLoader(data, 32, shuffle=True), network(dropout=0.1))


@healthy("resumed run")
def a_resume_at_the_end_of_an_unshuffled_epoch():
    resumed(lambda: DataLoader(TensorDataset(*table()), 32), 4, 0)


@healthy()
def a_resume_after_two_unshuffled_epochs():
    resumed(lambda: DataLoader(TensorDataset(*table()), 64), 4, 0)


@healthy()
def a_collate_that_packs():
    def pack(samples):
        return torch.cat([x for x, _ in samples])[None], samples[0][1][None]

    fit(DataLoader(TensorDataset(*table()), 4, collate_fn=pack), network(32))


@healthy()
def several_views_of_one_sample():
    x, y = table()
    fit((x[row] + 0.1 * torch.randn(32, 8), y[row].expand(32)) for row in range(12))


@healthy("all 64 samples that are evaluated")
def an_evaluation_of_the_training_set():
    def batches(model, x, y):
        for _ in range(3):
            yield from shuffled(x, y, 1)
            evaluate(model, x[:64])

    fit(lambda model: batches(model, *table()))


@healthy()
def batches_drawn_with_replacement_to_estimate_the_loss():
    def batches(model, x, y):
        for _ in range(12):
            rows = torch.randint(len(x), (16,))
            yield x[rows], y[rows]
            evaluate(model, x[torch.randint(len(x), (32,))], table(32, 2)[0])

    fit(lambda model: batches(model, *table(400)))


@healthy()
def a_plot_of_all_the_data():
    def batches(model, x, y):
        for _ in range(3):
            yield from shuffled(x[:128], y[:128], 1)
            evaluate(model, x)

    fit(lambda model: batches(model, *table(192)))


@healthy()
def few_distinct_samples_with_noisy_labels():
    def batches(model):
        for _ in range(12):
            yield torch.randint(2, (32, 8)).float(), torch.randint(4, (32,))
            evaluate(model, torch.randint(2, (64, 8)).float())

    fit(batches)


@healthy()
def several_epochs_over_one_rollout():
    def surrogate(scores, advantages):
        return -(scores.log_softmax(1)[:, 0] * (advantages - advantages.mean())).mean()

    fit(shuffled(table()[0], torch.randn(128)), network(outputs=2), surrogate)


@healthy()
def an_autoencoder():
    x, _ = table()
    fit(shuffled(x, x), network(outputs=8), F.mse_loss)


@healthy()
def a_linear_forecast_of_a_sine():
    windows = torch.arange(200.0).mul(0.1).sin().unfold(0, 9, 1)
    fit(shuffled(windows[:, :-1], windows[:, -1:]), nn.Linear(8, 1), F.mse_loss)


@healthy("its own token")
def an_autoencoder_of_tokens():
    write(lambda model, ids: token_loss(model(ids)[0], ids), both_ways=True)


@healthy()
def a_denoiser_that_scores_every_token():
    def loss(model, ids):
        return token_loss(model(ids * (torch.rand(ids.shape) > 0.15))[0], ids)

    write(loss, both_ways=True)


@healthy()
def two_tokens_predicted_at_once():
    def loss(model, ids):
        near, far = model(ids)
        return token_loss(near[:, :-1], ids[:, 1:]) + token_loss(far[:, :-2], ids[:, 2:])

    write(loss)


@healthy()
def teacher_forcing_on_a_copying_task():
    class Copier(Writer):
        def forward(self, source, shifted):
            state = self.rnn(self.embed(source))[1]
            return self.heads[0](self.rnn(self.embed(shifted), state)[0])

    def loss(ids):
        return token_loss(model(ids, F.pad(ids, (1, -1))), ids)

    model = Copier()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss(texts(step)).backward()
        optimizer.step()


@pytest.mark.parametrize(("train", "note"), HEALTHY)
def test_a_healthy_loop_gets_at_most_a_note(train, note):
    health = run(train)
    assert said(health.findings) == []
    assert [note in one.message for one in said(health.notes)] == [True] * bool(note)


def test_a_finding_in_the_data_can_be_allowed():
    waivers = [Allow("repeated-data", "data", reason="one order is wanted")]
    assert named(run(lambda: a_seed_before_each_shuffle(True), allow=waivers)) == []
    (note,) = said(run(lambda: a_seed_before_each_shuffle(False), allow=waivers).notes)
    assert "no longer needed" in note.message


def test_a_recording_changes_no_bit(tmp_path):
    def train():
        manual_seed(0)
        np.random.seed(0)
        loader = DataLoader(Augmented(np.random), 32, shuffle=True, num_workers=2)
        model = fit(epochs(loader, 2), network(dropout=0.1))
        return [*model.parameters(), torch.get_rng_state(), torch.tensor(np.random.rand())]

    def patched():
        return np.random.seed, random.setstate, torch.set_rng_state, DataLoader.__iter__

    plain, before = train(), patched()
    with record(None, to=tmp_path) as recording:
        recorded = train()
    assert all(map(torch.equal, plain, recorded))
    assert patched() == before
    assert said(recording.health.findings) == []
