"""Run by `test_sharded.py` once for each rank. All make the same whole tensors, and check their shards by them."""

import copy
import datetime
import itertools
import json
import math
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import tvmops
from calls import STATS
from tvmops.ops.families.head import chunks
from tvmops.torch.functional import clip_grad_norm_

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def close(got, expected, tolerance=2e-5):
    assert type(got) is torch.Tensor
    expected = expected.detach()
    largest = expected[expected.isfinite()].abs().max().item() if expected.isfinite().any() else 0
    torch.testing.assert_close(got.detach(), expected, rtol=tolerance, atol=tolerance * largest / 10, equal_nan=True)


def ways_to_shard(mesh, classes):
    """The classes of each rank: as PyTorch deals them, and with a first rank that has none and a last that has most."""
    even = [len(part) for part in torch.arange(classes).chunk(mesh.size())]
    return [*even, 0, 0][: mesh.size()], [*range(mesh.size() - 1), classes - sum(range(mesh.size() - 1))]


def by_classes(whole, mesh, counts):
    own = whole.detach().split(counts)[mesh.get_local_rank()].clone()
    return DTensor.from_local(own, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()).requires_grad_()


def head(classes=37, dtype=torch.float32):
    x, w, bias = (torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 9, 6), (classes, 6), (classes,)))
    labels = torch.randint(classes, (2, 9))
    labels[0, :4] = -100
    return x, w, bias, labels


def assert_as_whole(mesh, function, x, w, bias, labels, tolerance=2e-5, **options):
    expected = tvmops.nested.listed(function(x, w, labels, bias=bias, **options))
    upstream = [torch.rand_like(one) for one in expected if one.requires_grad]
    gradients = torch.autograd.grad([one for one in expected if one.requires_grad], (x, w, bias), upstream)
    for counts in ways_to_shard(mesh, len(w)):
        parts = by_classes(w, mesh, counts), by_classes(bias, mesh, counts)
        found = tvmops.nested.listed(function(x, parts[0], labels, bias=parts[1], **options))
        for pair in zip(found, expected, strict=True):
            close(*pair, tolerance)
        for _ in range(2):
            dx, *others = torch.autograd.grad([one for one in found if one.requires_grad], (x, *parts), upstream, True)
            close(dx, gradients[0], tolerance)
            for got, whole in zip(others, gradients[1:], strict=True):
                assert (got.placements, got.shape) == ((Shard(0),), whole.shape)
                pieces = list(whole.split(counts))
                pieces[mesh.get_local_rank()] = got.to_local()
                close(torch.cat(pieces), whole, tolerance)


@check
def cross_entropy(mesh):
    for classes, reduction in itertools.product((37, 4), ("none", "mean")):
        options = {"weight": torch.rand(classes), "sample_weight": torch.rand(2, 9).round(), "reduction": reduction}
        options |= {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 4.0 if classes > 4 else None}
        with mock.patch.object(chunks, "CHUNK_BYTES", 700):
            assert_as_whole(mesh, tvmops.linear_cross_entropy, *head(classes), **options)
    assert_as_whole(mesh, tvmops.linear_cross_entropy, *head(dtype=torch.bfloat16), 2e-2, reduction="sum")


@check
def token_stats(mesh):
    for classes in (37, 1):
        assert_as_whole(mesh, tvmops.linear_token_stats, *head(classes), outputs=STATS, temperature=0.7)


@check
def ties_masked_shards_and_confident_rows(mesh):
    x, w = torch.eye(3), torch.tensor([[0, 0, 0], [0, 0, 0], [5, -9, 0], [1, -9, 0], [5, 20, 0], [2, 0, 0.0]])
    bias, labels = torch.tensor([-math.inf, -math.inf, 0, 0, 0, 0]), torch.tensor([2, 4, 0])
    expected = tvmops.linear_token_stats(x, w, labels, bias=bias, outputs=STATS)
    found = tvmops.linear_token_stats(x, distribute_tensor(w, mesh, [Shard(0)]), labels, bias=bias, outputs=STATS)
    assert found["argmax"].tolist() == [2, 4, 2]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@check
def companions_a_plain_bias_and_two_axes(mesh):
    x, w, bias, labels = head()
    loss, expected = tvmops.linear_cross_entropy_and_grad(x.detach(), w.detach(), labels, bias=bias.detach())
    grid = init_device_mesh("cpu", (1, mesh.size()))
    for placements in ([Replicate(), Shard(0)], [Shard(0), Shard(0)], [Shard(0), Replicate()]):
        own = distribute_tensor(w.detach(), grid, placements)
        found, (dx, dw, dbias) = tvmops.linear_cross_entropy_and_grad(x.detach(), own, labels, bias=bias.detach())
        for pair in zip((found, dx, dw.full_tensor(), dbias.full_tensor()), (loss, *expected), strict=True):
            close(*pair)
        close(torch.autograd.grad(tvmops.linear_cross_entropy(x, own, labels, bias=bias).sum(), bias)[0], expected[2])
    compiled = torch.compile(lambda w: 2 * tvmops.linear_cross_entropy(x, w, labels, bias=bias), backend="aot_eager")
    close(compiled(own), 2 * loss)


def gradients_on(mesh):
    """Whole tensors, and the same with every placement, on two meshes. Some shards are empty."""
    grid, share = init_device_mesh("cpu", (mesh.size(), 1)), (mesh.get_rank() + 1) / sum(range(mesh.size() + 1))
    whole = [torch.randn(shape) for shape in ((7, 5), (1, 3), (4, 4), (9,), (5, 2), (3,))]
    placed = [(mesh, [Shard(0)]), (mesh, [Shard(0)]), (mesh, [Replicate()]), (grid, [Shard(0), Replicate()])]
    sharded = [distribute_tensor(one.clone(), *where) for one, where in zip(whole, placed, strict=False)]
    return whole, [*sharded, DTensor.from_local(whole[4] * share, mesh, [Partial()]), whole[5].clone()]


def gathered(one):
    return one.full_tensor() if isinstance(one, DTensor) else one


@check
def norms(mesh):
    whole, sharded = gradients_on(mesh)
    for p in (2, 1, 0, 3.5, math.inf, -math.inf, -2):
        close(
            tvmops.global_norm(sharded[::-1], p), torch.linalg.vector_norm(torch.cat([*map(torch.flatten, whole)]), p)
        )
    close(tvmops.global_norm(sharded[0]), whole[0].norm())
    leaves = [[one.requires_grad_() for one in some] for some in (sharded, whole)]
    for got, expected in zip(*(torch.autograd.grad(tvmops.global_norm(some), some) for some in leaves), strict=True):
        close(gathered(got), expected)


@check
def clipping(mesh):
    whole, sharded = gradients_on(mesh)
    # Often enough for the list to be known.
    for halvings in range(20):
        limit = 2.0**-halvings
        close(tvmops.clip_by_global_norm_(iter(sharded), limit), tvmops.clip_by_global_norm_(whole, limit))
    for got, expected in zip(sharded, whole, strict=True):
        close(gathered(got), expected)


@check
def fsdp2_clipping(mesh):
    from torch.distributed.fsdp import fully_shard

    plain = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))
    model, x = fully_shard(copy.deepcopy(plain), mesh=mesh), torch.randn(4, 5)
    for one in (plain, model):
        one(x).square().sum().backward()
    close(clip_grad_norm_(model.parameters(), 0.1), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    for got, expected in zip(model.parameters(), plain.parameters(), strict=True):
        close(got.grad.full_tensor(), expected.grad)


@check
def bad_input_on_one_rank(mesh):
    x, w, _, labels = head()
    w, last = distribute_tensor(w.detach(), mesh, [Shard(0)]).requires_grad_(), mesh.size() - 1
    is_bad, (_, arrays) = mesh.get_rank() == last, gradients_on(mesh)
    before, w.grad = [gathered(one).clone() for one in arrays], torch.ones_like(w)

    def entropy(x=x, labels=labels, **options):
        return tvmops.linear_cross_entropy(x, w, labels, **options)

    def without_gradient():
        own = w.detach().requires_grad_()
        own.grad = None if is_bad else w.grad
        clip_grad_norm_([own], 1.0)

    def failing_backward():
        loss = entropy().sum()
        with mock.patch.object(chunks, "of", side_effect=tvmops.Error("no room") if is_bad else chunks.of):
            loss.backward()

    for text, call in {
        r"labels\[0, 0\] is 99": lambda: entropy(labels=torch.full_like(labels, 99) if is_bad else labels),
        "x holds int64": lambda: entropy(x.long() if is_bad else x),
        "softcap is -1": lambda: entropy(softcap=-1 if is_bad else None),
        "labels is .*checksum.* expected the same": lambda: entropy(labels=labels.roll(is_bad * 1)),
        f"z_loss is 0.5 on rank {last}": lambda: entropy(z_loss=0.5 * is_bad),
        "x is .* with a gradient": lambda: entropy(x.detach() if is_bad else x),
        "outputs": lambda: tvmops.linear_token_stats(x, w, labels, outputs=("nothing" if is_bad else "entropy",)),
        "no room": failing_backward,
        r"arrays\[6\] holds int64": lambda: tvmops.global_norm([*arrays, torch.arange(3) if is_bad else torch.ones(3)]),
        "shares memory": lambda: tvmops.clip_by_global_norm_([*arrays, arrays[0] if is_bad else torch.ones(1)], 0.1),
        "max_norm is 'x'": lambda: clip_grad_norm_([w], "x" if is_bad else 1.0),
        "whether each mesh has gradients": without_gradient,
        "expected Shard.0., by classes": lambda: tvmops.linear_cross_entropy(
            x, w.redistribute(None, [Shard(1)]), labels
        ),
    }.items():
        with pytest.raises(tvmops.Error, match=text):
            call()
    assert all(torch.equal(gathered(one), earlier) for one, earlier in zip(arrays, before, strict=True))
    close(entropy(), tvmops.linear_cross_entropy(x, w.full_tensor(), labels))


def trains_as_stock(mesh, wrap, is_patched_first=True, **options):
    from language_models import assert_alike, batch, our_warnings, runs, tiny, watching_logits

    found = []
    for is_patched in (False, True):
        model = tiny(**options)
        with our_warnings() as texts:
            patched = is_patched and is_patched_first and tvmops.torch.patch(model)
            wrapped = wrap(model)
            patched = patched or (is_patched and tvmops.torch.patch(wrapped))
            optimiser, losses = torch.optim.SGD(wrapped.parameters(), 0.1), []
            with watching_logits() as watch:
                for number in range(2):
                    losses.append(wrapped(**batch(10 * number + mesh.get_rank())).loss)
                    losses[-1].backward()
                    gradients = {name: gathered(one.grad).clone() for name, one in model.named_parameters()}
                    optimiser.step()
                    optimiser.zero_grad()
        assert (watch.made, texts) == (not is_patched, [])
        found.append((torch.stack(losses), gradients))
    assert runs(patched, "the head of") == 2
    patched.undo()
    close(found[1][0], found[0][0])
    assert_alike(found[1][1], found[0][1])
    assert isinstance(wrapped(**batch()).logits, torch.Tensor)


@check
def patched_ddp(mesh):
    trains_as_stock(mesh, lambda model: torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True))


@check
def patched_fsdp2(mesh):
    from torch.distributed.fsdp import fully_shard

    def wrap(model):
        fully_shard(model.model.layers[0], mesh=mesh)
        # As Accelerate does it.
        if not model.config.tie_word_embeddings:
            fully_shard([model.model.norm, model.lm_head], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for is_patched_first, is_tied in ((True, False), (False, False), (True, True)):
        trains_as_stock(mesh, wrap, is_patched_first, tie_word_embeddings=is_tied)


if __name__ == "__main__":
    folder, rank, count, *names = sys.argv[1:]
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", store, patience, int(count), int(rank))
    outcomes, mesh = {}, init_device_mesh("cpu", (int(count),))
    for name in names:
        torch.manual_seed(0)
        try:
            CHECKS[name](mesh)
            outcomes[name] = ""
        except BaseException:
            outcomes[name] = traceback.format_exc()
            break
        finally:
            (Path(folder) / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
