"""Fine-tune DistilGPT2 for some steps, in plain PyTorch and with tvmops' loss and clipping, and compare the two.

It needs ``pip install transformers``, and downloads the model. The text is Python's own help.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

import tvmops


def plain_step(hidden, head, targets, parameters):
    loss = F.cross_entropy(F.linear(hidden, head).flatten(0, 1), targets.flatten())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    return loss


def tvmops_step(hidden, head, targets, parameters):
    loss = tvmops.linear_cross_entropy(hidden, head, targets, reduction="mean")
    loss.backward()
    tvmops.clip_by_global_norm_([parameter.grad for parameter in parameters], 1.0, eps=1e-6)
    return loss


def train(step, body, head, batches):
    """The loss and the seconds of each step. `body` gives the last hidden state, and holds `head` among its weights."""
    parameters, losses, seconds = list(body.parameters()), [], []
    optimiser = torch.optim.AdamW(parameters, lr=5e-5, fused=True)
    for tokens in batches:
        start = time.perf_counter()
        losses.append(step(body(tokens[:, :-1])[0], head, tokens[:, 1:], parameters).item())
        optimiser.step()
        optimiser.zero_grad()
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def run(step, given):
    from transformers import AutoModel, AutoTokenizer

    # Without dropout, the two runs can be compared step by step.
    body = AutoModel.from_pretrained(given.model).eval()
    tokens = AutoTokenizer.from_pretrained(given.model)("".join(topics.values()), verbose=False).input_ids
    batches = torch.tensor(tokens[: given.steps * given.batch * (given.length + 1)])
    figures = train(step, body, body.get_input_embeddings().weight, batches.view(given.steps, given.batch, -1))
    return *figures, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_alone(step, given):
    """`run` in a process of its own, whose peak memory is then its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, step, given).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    given = parser.parse_args()
    # A process that compiles kernels also holds the compiler, about 200 MB. Later ones load them from the cache.
    print("Taking one step, so that the kernels are compiled before anything is measured.")
    run_alone(tvmops_step, argparse.Namespace(**vars(given) | {"steps": 1}))
    for name, step in {"PyTorch": plain_step, "tvmops": tvmops_step}.items():
        losses, seconds, peak = run_alone(step, given)
        print(f"{name:8} losses {' '.join(f'{loss:.5f}' for loss in losses)}")
        print(f"{'':8} {statistics.median(seconds):.2f} s a step, {peak / 1e6:.0f} MB at the peak")


if __name__ == "__main__":
    main()
