"""Fine-tune a language model for a few steps, without and with ``tvmops.torch.patch(model)``, and compare the two.

It needs ``pip install trl``, and downloads the model. It trains on the text of Python's built-in help.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl

import tvmops

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")


def make_trainer(model, tokenizer, given, folder):
    """TRL's ``SFTTrainer``, or transformers' own ``Trainer``. The start of each text is its prompt."""
    text = tokenizer("".join(topics.values()), verbose=False).input_ids
    tokens = torch.tensor(text[: given.steps * given.batch * given.length]).view(-1, given.length)
    labels = tokens.masked_fill(torch.arange(given.length) < given.prompt * given.length, -100)
    data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": labels})
    options = {"max_steps": given.steps, "per_device_train_batch_size": given.batch, "logging_steps": 1}
    options |= {"use_cpu": not torch.cuda.is_available(), "bf16": False, "activation_checkpointing": False}
    options |= {"output_dir": folder, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    if given.trainer == "trl":
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=data, processing_class=tokenizer)
    else:
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(is_patched, given):
    """The loss and the seconds of each step, the peak of memory in bytes, and the patch's report."""
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    patched = tvmops.torch.patch(model) if is_patched else None  # the one line
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, transformers.AutoTokenizer.from_pretrained(given.model), given, folder)
        trainer.add_callback(Clock)
        trainer.train()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, [end - start for start, end in itertools.pairwise(ends)], peak, str(patched)


def train_alone(is_patched, given):
    """`train` in a process of its own, whose peak memory is then its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, is_patched, given).result()


def first_available(names):
    for name in names[:-1]:
        try:
            transformers.AutoConfig.from_pretrained(name)
            return name
        except OSError:
            print(f"{name} is not available.")
    return names[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a name on the Hugging Face hub, or a folder; by default {MODELS[0]}")
    parser.add_argument("--trainer", choices=("trl", "transformers"), default="trl")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--prompt", type=float, default=0, help="the share of each text that has no loss")
    given = parser.parse_args()
    given.model = given.model or first_available(MODELS)
    # A process that compiles kernels also holds the compiler, about 200 MB. Later ones load them from the cache.
    print(f"Taking a short step of {given.model}, so that the kernels are compiled before anything is measured.")
    train_alone(True, argparse.Namespace(**vars(given) | {"steps": 1, "batch": 1, "length": 32}))
    for name, is_patched in (("stock", False), ("patched", True)):
        losses, seconds, peak, report = train_alone(is_patched, given)
        print(f"{name:8} losses {' '.join(f'{loss:.5f}' for loss in losses)}")
        print(f"{'':8} {statistics.median(seconds):.2f} s a step, {peak / 1e6:.0f} MB at the peak")
    print(report)


if __name__ == "__main__":
    main()
