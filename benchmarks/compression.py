"""Trains a small network on compressed gradients, with sjlt and with PyTorch's PowerSGD.

Run it as `python -m benchmarks.compression`. It has one worker, so it measures no link's time.
"""

import itertools
import math
import statistics
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import sjlt

STEPS = 400
BATCH_SIZE = 64
SEEDS = range(3)
RANKS = (8, 1)
STRONGEST = 500  # times, which is beyond PowerSGD's reach
# With momentum, each is multiplied by 1 − momentum, so that the steps are as long.
LEARNING_RATES = (0.03, 0.1, 0.3, 1.0, 3.0)
MOMENTA = (0.0, 0.9)

# Gives the module to call, and a function of the step's number that rewrites `.grad`.
Method = Callable[[nn.Module], tuple[nn.Module, Callable[[int], None] | None]]


def network() -> nn.Module:
    hidden = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def projected(k: int, has_feedback: bool) -> Method:
    def prepare(model: nn.Module) -> tuple[nn.Module, Callable[[int], None]]:
        parameters = list(model.parameters())
        sizes = [each.numel() for each in parameters]
        d = sum(sizes)
        error = torch.zeros(d)

        def compress(step: int) -> None:
            wanted = parameters_to_vector(each.grad for each in parameters) + error
            restored = sjlt.transpose(sjlt.project(wanted, k, seed=step), d, seed=step)
            if has_feedback:
                restored *= k / d
                error.copy_(wanted - restored)
            for parameter, part in zip(parameters, restored.split(sizes), strict=True):
                parameter.grad = part.view_as(parameter)

        return model, compress

    return prepare


def power_sgd(rank: int) -> Method:
    def prepare(model: nn.Module) -> tuple[nn.Module, None]:
        wrapped = nn.parallel.DistributedDataParallel(model)
        state = powerSGD_hook.PowerSGDState(
            None,
            rank,
            start_powerSGD_iter=2,
            min_compression_rate=1,
            orthogonalization_epsilon=1e-8,
        )
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return wrapped, None

    return prepare


def numbers_sent(rank: int) -> int:
    """PowerSGD sends two factors of each matrix, and each vector whole."""
    shapes = [each.shape for each in network().parameters()]
    return sum(rank * sum(shape) if len(shape) == 2 else shape.numel() for shape in shapes)


def final_loss(
    method: Method, data: tuple[Tensor, Tensor], rate: float, momentum: float, seed: int
) -> float:
    images, labels = data
    torch.manual_seed(seed)
    model = network()
    batches = torch.randint(len(images), (STEPS, BATCH_SIZE))
    optimizer = torch.optim.SGD(model.parameters(), rate * (1 - momentum), momentum)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    called, compress = method(model)
    for step, rows in enumerate(batches):
        optimizer.zero_grad()
        cross_entropy(called(images[rows]), labels[rows]).backward()
        if compress:
            compress(step)
        optimizer.step()
        schedule.step()
    loss = cross_entropy(model(images), labels).item()
    return loss if math.isfinite(loss) else math.inf


def main() -> None:
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    pixels, digits = load_digits(return_X_y=True)
    data = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    d = sum(each.numel() for each in network().parameters())
    methods: dict[str, Method] = {"uncompressed": lambda model: (model, None)}
    for rank in RANKS:
        methods[f"PowerSGD, {d / numbers_sent(rank):.0f} times"] = power_sgd(rank)
    for k in [*map(numbers_sent, RANKS), d // STRONGEST]:
        methods[f"unbiased, {d / k:.0f} times"] = projected(k, has_feedback=False)
        methods[f"error feedback, {d / k:.0f} times"] = projected(k, has_feedback=True)
    print(f"{d} parameters. The first seed chooses the learning rate.")
    for (name, method), momentum in itertools.product(methods.items(), MOMENTA):
        first = {
            rate: final_loss(method, data, rate, momentum, SEEDS[0]) for rate in LEARNING_RATES
        }
        rate = min(first, key=first.__getitem__)
        losses = [first[rate]]
        losses += [final_loss(method, data, rate, momentum, seed) for seed in SEEDS[1:]]
        print(
            f"{name}, momentum {momentum}: {statistics.median(losses):.3f} "
            f"({min(losses):.3f} to {max(losses):.3f}) at the rate {rate}. All rates: "
            + ", ".join(f"{loss:.3g}" for loss in first.values()),
            flush=True,
        )
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
