"""Training as PyTorch's users set it up: in mixed precision, and on several processes."""

import concurrent.futures
import json

import pytest
import torch
import torch.nn.functional as F

from helpers import assert_close, python
from tvmops.torch import functional


def test_a_scaler_with_autocast_and_channels_last():
    def train(entropy, clip):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 5, 1).to(memory_format=torch.channels_last)
        images, labels = torch.randn(4, 3, 8, 8).to(memory_format=torch.channels_last), torch.randint(5, (4, 8, 8))
        # The first scales overflow float16, and those steps must be skipped.
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler("cpu", 2.0**23)
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            yield loss.item(), scaler.get_scale()

    ours = list(train(functional.cross_entropy, functional.clip_grad_norm_))
    assert_close(ours, list(train(F.cross_entropy, torch.nn.utils.clip_grad_norm_)), 1e-4)
    assert ours[-1][0] < ours[0][0]
    assert ours[0][1] < 2.0**23


RANK = """
    import json, os, torch, torch.distributed as dist, tvmops

    rank, ranks = int(os.environ["RANK"]), int(os.environ["RANKS"])
    dist.init_process_group("gloo", init_method=os.environ["STORE"], rank=rank, world_size=ranks)
    torch.manual_seed(0)
    features, labels = torch.randn(90, 6), torch.randint(5, (90,))
    # The ranks have unequal shares, so only a global count gives the gradient of one process.
    own = slice(None) if ranks == 1 else slice(20) if rank else slice(20, None)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(5):
        positives = (labels[own] < 4).sum()
        dist.all_reduce(positives)
        optimizer.zero_grad()
        logits = model(features[own])
        tvmops.sigmoid_focal_loss(logits, labels[own], reduction="sum", normalizer=positives / ranks).backward()
        optimizer.step()
    print(json.dumps(model.module.weight.tolist()))
    dist.destroy_process_group()
"""


@pytest.mark.exhaustive
def test_two_processes_on_one_cold_cache_train_as_one(tmp_path):
    def run(rank, ranks):
        store, cache = (tmp_path / f"store{ranks}").as_uri(), tmp_path / "cache"
        done = python(RANK, RANK=rank, RANKS=ranks, STORE=store, TVMOPS_CACHE_DIR=cache, GLOO_SOCKET_IFNAME="lo")
        return json.loads(done.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor() as threads:
        first, second = threads.map(run, (0, 1), (2, 2))
    assert first == second
    assert_close(first, run(0, 1), 1e-4)
    assert {len(list(entry.glob("*.*"))) for entry in (tmp_path / "cache" / "kernels").iterdir()} == {1}
