import numpy as np
import pytest
import torch
from planted_bags import WIDTH, fit, planted_cohort, small, summarise
from sklearn.metrics import roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits

from eigenslide.training.aggregators import fitting
from eigenslide.training.aggregators.network import GatedAttention

pytestmark = pytest.mark.usefixtures("one_thread")
networks = pytest.mark.parametrize(
    "name", ["cimil", "anchored", "abmil", "clam", "dsmil", "transmil", "varmil", "chowder"]
)


@networks
def test_the_seed_alone_decides_the_weights(name):
    bags, labels, _ = planted_cohort(small(name), 4, seed=0)
    states = []
    for outside, seed in enumerate((0, 0, 1)):
        before = torch.manual_seed(outside).get_state()
        states.append(fit(small(name, epochs=1), bags, labels, seed=seed).state())
        assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_equal(states[0], states[1])
    with pytest.raises(AssertionError):
        np.testing.assert_equal(states[0], states[2])


@networks
def test_learns_in_emulated_bf16(name, monkeypatch):
    bags, labels, _ = planted_cohort(small(name), 24, seed=0)
    monkeypatch.setattr(fitting, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(fitting, "_MIN_BF16_ROWS", 1)
    monkeypatch.setattr(fitting, "_MIN_BF16_VALUES", 1)
    mixed, plain = (fit(small(name, epochs=4, precision=p), bags, labels) for p in ("auto", "fp32"))
    summaries = summarise(mixed, bags)
    assert not np.array_equal(mixed.predict(summaries), plain.predict(summaries))
    assert roc_auc_score(labels, mixed.predict(summaries)[:, 1]) > 0.9


def test_cimil_trains_as_a_plain_pytorch_loop_does():
    model = small("cimil", smoothing=0.1, epochs=3)
    bags, _, _ = planted_cohort(model, 8, seed=0)
    labels, visited = [0, 0, 0, 0, 0, 0, 1, 1], []
    summaries = summarise(model, bags)

    class Recorded(list):
        def __getitem__(self, patient):
            visited.append(patient)
            return super().__getitem__(patient)

    model.fit(Recorded([summary] for summary in summaries), labels, seed=5)
    assert len(visited) == 3 * 8

    torch.manual_seed(5)
    network = model.build()
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01, betas=(0.7, 0.99))
    for patient in visited:
        vectors = torch.tensor(model.summary.unpack(summaries[patient])[1])
        target = torch.tensor([labels[patient] * 0.9 + 0.05])
        weight = 8 / (2 * labels.count(labels[patient]))
        optimiser.zero_grad()
        (weight * binary_cross_entropy_with_logits(network([vectors]), target)).backward()
        optimiser.step()
    torch.testing.assert_close(model.network.state_dict(), network.state_dict(), atol=1e-3, rtol=0)


def test_anchored_attends_to_the_mean_and_a_step_each_way():
    model = small("anchored", epochs=1)
    bags, labels, _ = planted_cohort(model, 4, seed=0)
    summary = fit(model, bags, labels).summary.compute(bags[0])
    mean, vectors, spreads = model.summary.unpack(summary)
    steps = vectors * spreads[:, None]
    points = model.standardise(torch.tensor(np.vstack([mean, mean + steps, mean - steps])))
    plain = GatedAttention(model.width, 1, hidden=16, gate=8, heads=3)
    plain.load_state_dict(model.network.state_dict())
    assert model.predict([summary])[0, 1] == pytest.approx(plain([points]).sigmoid().item(), 1e-5)


@pytest.mark.parametrize("name", ["cimil", "anchored", "abmil", "varmil", "rare"])
def test_bags_that_share_a_step_give_what_they_do_alone(name):
    network = small(name, n_classes=3).build()
    bags = [torch.randn(size, WIDTH) for size in (5, 1, 9, 2)]
    alone = torch.stack([network([bag]) for bag in bags])
    torch.testing.assert_close(network.outputs(bags), alone)


@pytest.mark.parametrize("name", ["abmil", "varmil"])
def test_a_sampled_gradient_averages_to_the_exact_one(name):
    torch.manual_seed(0)
    network, bag = small(name, gradient_tiles=100).build(), 3 * torch.randn(500, WIDTH)

    def gradient():
        output = network([bag])
        parts = torch.autograd.grad(output.sum(), list(network.parameters()))
        return torch.cat([output.detach(), *(part.flatten() for part in parts)])

    sampled = torch.stack([gradient() for _ in range(200)])
    network.eval()
    exact = gradient()
    assert sampled[:, 0].numpy() == pytest.approx(exact[0].item(), abs=1e-6)
    assert (sampled[0] - exact).norm() > 3 * (sampled.mean(0) - exact).norm()
    assert (sampled.mean(0) - exact).norm() < 0.03 * exact.norm()


def test_a_fit_stops_once_it_has_converged_and_not_on_a_plateau(monkeypatch):
    epochs, end = [], fitting.Fitting.end_epoch
    monkeypatch.setattr(fitting.Fitting, "end_epoch", lambda self: epochs.append(end(self)))
    bags, labels, _ = planted_cohort(small("abmil"), 24, seed=0)
    counts = []
    for values in ({}, {"tolerance": 0}, {"learning_rate": 1e-7}):
        fit(small("abmil", epochs=15, **values), bags, labels)
        counts.append(len(epochs) - sum(counts))
    assert counts[0] < 10
    assert counts[1:] == [15, 15]
