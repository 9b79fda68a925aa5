"""Real trainers give the same losses and weight updates with the one line as without it."""

import contextlib
import sys
from typing import NamedTuple

import pytest
import torch

import tvmops
from helpers import require_module
from language_models import (
    WORDS,
    assert_alike,
    batch,
    our_warnings,
    runs,
    tiny,
    tokenizer,
    transformers,
    watching_logits,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:tvmops")]
require_module("trl", imported=False)
STEPS = 2


@pytest.fixture
def usual(tmp_path):
    """Plain SGD, since Adam's first steps would not show the size of a gradient."""
    return {
        **{"output_dir": tmp_path, "use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True},
        **{"max_steps": STEPS, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.3},
        **{"per_device_train_batch_size": 2, "bf16": False, "activation_checkpointing": False},
    }


class Trained(NamedTuple):
    logs: list
    updates: dict
    made_logits: bool
    patched: object


def trained(make, is_patched, is_late=False):
    """`make` gives a model, and a function from that to its trainer."""
    model, trainer_of = make()
    with contextlib.ExitStack() as stack:
        patched = is_patched and not is_late and stack.enter_context(tvmops.torch.patch(model))
        trainer = trainer_of(model)
        patched = patched or (is_patched and stack.enter_context(tvmops.torch.patch(trainer.model)))
        before = {name: one.detach().clone() for name, one in trainer.model.named_parameters() if one.requires_grad}
        with watching_logits() as watch:
            trainer.train()
    updates = {name: one.detach() - before[name] for name, one in trainer.model.named_parameters() if name in before}
    return Trained(trainer.state.log_history, updates, watch.made, patched)


def assert_as_stock(make, title, calls, figures=("loss", "grad_norm"), tolerance=1e-4, makes_logits=False, **when):
    stock, ours = trained(make, False), trained(make, True, **when)
    assert (stock.made_logits, ours.made_logits) == (True, makes_logits)
    assert (runs(ours.patched, title), runs(ours.patched, "the clipping")) == (calls, STEPS)
    for name in figures:
        found, expected = ([entry[name] for entry in one.logs if name in entry] for one in (ours, stock))
        assert expected
        assert found == pytest.approx(expected, rel=tolerance), name
    assert_alike(ours.updates, stock.updates, tolerance)


def examples(count=8):
    return [{name: values[0].tolist() for name, values in batch(seed, rows=1).items()} for seed in range(count)]


def with_lora(model, **options):
    import peft

    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM", **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


MODELS = {
    "plain": (tiny, {}),
    "accumulation": (tiny, {"gradient_accumulation_steps": 2}),
    "bf16 autocast": (tiny, {"bf16": True}),
    "checkpointing": (tiny, {"activation_checkpointing": True}),
    "tied weights": (lambda: tiny(tie_word_embeddings=True), {}),
    "LoRA": (lambda: with_lora(tiny()), {"gradient_accumulation_steps": 2}),
    "LoRA and a trained head": (lambda: with_lora(tiny(), modules_to_save=["lm_head"]), {}),
    "compiled": (lambda: tiny(use_cache=False), {"torch_compile": True, "torch_compile_backend": "aot_eager"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_trainer(usual, name):
    make, options = MODELS[name]
    torch.compiler.reset()

    def trainer_of(model):
        return transformers.Trainer(model, transformers.TrainingArguments(**usual | options), train_dataset=examples())

    calls = 1 if name == "compiled" else STEPS * options.get("gradient_accumulation_steps", 1)
    assert_as_stock(lambda: (make(), trainer_of), "the head of", calls, tolerance=2e-2 if "bf16" in options else 1e-4)


def test_evaluation_with_compute_metrics(usual):
    def trainer_of(model):
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(**usual, eval_strategy="steps", eval_steps=1),
            train_dataset=examples(),
            eval_dataset=examples(3),
            compute_metrics=lambda found: {"spread": float(found.predictions.std())},
        )

    assert_as_stock(lambda: (tiny(), trainer_of), "the head of", STEPS, ("eval_loss", "eval_spread"), makes_logits=True)


def test_trainer_s_own_smoothing_needs_the_logits_and_says_so(usual):
    def trainer_of(model):
        arguments = transformers.TrainingArguments(**usual, label_smoothing_factor=0.1)
        return transformers.Trainer(model, arguments, train_dataset=examples())

    with our_warnings() as texts:
        assert_as_stock(lambda: (tiny(), trainer_of), "the head of", 0, makes_logits=True)
    assert ["without being given its labels" in text for text in texts] == [True]


def texts(*columns):
    import datasets

    def text(seed):
        return "".join(f" {WORDS[token]}" for token in batch(seed, 1, 3 + seed % 5)["input_ids"][0])

    return datasets.Dataset.from_dict(
        {name: [text(8 * at + row) for row in range(8)] for at, name in enumerate(columns)}
    )


@pytest.mark.parametrize("way", ["plain", "patched late", "LoRA", "bf16 autocast", "capped"])
def test_sft(usual, way):
    import trl

    def trainer_of(model):
        options = trl.SFTConfig(**usual | {"bf16": way == "bf16 autocast"}, gradient_accumulation_steps=2)
        return trl.SFTTrainer(model, options, train_dataset=texts("prompt", "completion"), processing_class=tokenizer())

    def make():
        model = tiny("gemma2", final_logit_softcapping=2.0) if way == "capped" else tiny()
        return with_lora(model) if way == "LoRA" else model, trainer_of

    figures, tolerance = ("loss", "grad_norm", "entropy", "mean_token_accuracy"), 2e-2 if "bf16" in way else 1e-4
    assert_as_stock(make, "the head of TRL", 2 * STEPS, figures, tolerance, is_late=way == "patched late")


def test_a_patch_from_before_trl_was_imported_says_so(usual, monkeypatch):
    import trl

    with monkeypatch.context() as earlier:
        earlier.delitem(sys.modules, "trl")
        patched = tvmops.torch.patch(model := tiny())
    with patched, our_warnings() as found:
        data = texts("prompt", "completion")
        trl.SFTTrainer(model, trl.SFTConfig(**usual), train_dataset=data, processing_class=tokenizer()).train()
    assert ["import trl first" in text for text in found] == [True]


def test_dpo_with_a_reference_that_is_not_patched(usual):
    import trl

    def trainer_of(model):
        data, options = texts("prompt", "chosen", "rejected"), trl.DPOConfig(**usual, use_weighting=True)
        return trl.DPOTrainer(model, tiny(seed=1), options, train_dataset=data, processing_class=tokenizer())

    figures = ("loss", "grad_norm", "entropy", "logits/chosen", "logps/rejected", "rewards/margins")
    assert_as_stock(lambda: (tiny(), trainer_of), "the head of TRL", 2 * STEPS, figures)


def test_grpo(usual):
    import trl

    def trainer_of(model):
        options = trl.GRPOConfig(**usual, num_generations=2, max_completion_length=5, temperature=0.8)
        return trl.GRPOTrainer(
            model,
            lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
            options,
            train_dataset=texts("prompt"),
            processing_class=tokenizer(),
        )

    # Generation makes the logits of one token at a time.
    figures = ("grad_norm", "entropy", "reward")
    assert_as_stock(lambda: (tiny(), trainer_of), "the head of TRL", STEPS, figures, makes_logits=True)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_distillation_from_a_wider_teacher_that_is_not_patched(usual, beta):
    import trl

    def trainer_of(model):
        return trl.DistillationTrainer(
            model,
            teacher_model=tiny("gemma2", seed=1, hidden_size=40, final_logit_softcapping=2.0),
            args=trl.DistillationConfig(**usual, beta=beta, max_completion_length=5, temperature=1.3),
            train_dataset=texts("prompt"),
            processing_class=tokenizer(),
        )

    figures = ("loss", "grad_norm", "entropy")
    assert_as_stock(lambda: (tiny(), trainer_of), "the divergence of TRL", STEPS, figures, makes_logits=True)
