"""What a patched program can still do, and what `patch` tells it."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch

import tvmops
from helpers import python, require_module
from language_models import CLASSES, assert_alike, batch, our_warnings, runs, step, tiny, transformers, watching_logits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:tvmops")]
patch = tvmops.torch.patch


def is_fused(model):
    return not isinstance(model(**batch()).logits, torch.Tensor)


def state(model):
    return [
        (type(one), set(vars(one)), type(one).forward) for one in model.modules()
    ], transformers.Trainer._clip_grad_norm


def test_a_patch_lasts_until_its_last_handle_is_undone():
    model, other = tiny(), tiny()
    before = state(model)
    first, second = patch(model, linear=False), patch(model, model)
    assert is_fused(model)
    assert not is_fused(other)
    first.undo()
    first.undo()
    assert is_fused(model)
    assert runs(second, "the head of LlamaForCausalLM") == 2
    second.undo()
    assert not is_fused(model)
    assert state(model) == before


def test_a_patch_keeps_no_model_alive():
    model = tiny(dtype=torch.bfloat16)
    with patch(model, linear=True):
        step(model)
        held, model = weakref.ref(model.lm_head), None
        gc.collect()
        assert held() is None


@pytest.mark.parametrize(
    "use", [lambda z: z[0], lambda z: z + 1, torch.sum, lambda z: z.argmax(-1), lambda z: z.float().sum(), list]
)
def test_the_logits_of_a_training_step_say_how_to_get_them(use):
    with patch(model := tiny()), pytest.raises(tvmops.Error, match="keep_logits=True"):
        use(model(**batch()).logits)


def test_keep_logits():
    expected, gradients = step(model := tiny("gemma2", final_logit_softcapping=2.0))
    with patch(model), patch(model, keep_logits=True) as patched:
        outputs, found = step(model)
    assert runs(patched, "the head of") == 1
    assert torch.equal(outputs.logits, expected.logits)
    assert outputs.logits.requires_grad
    assert_alike(found, gradients)


def test_evaluation_and_generation_are_as_in_stock():
    model, prompt = tiny().eval(), batch()["input_ids"]
    expected, text, signature = (
        model(**batch()),
        model.generate(prompt, max_new_tokens=4),
        inspect.signature(model.forward),
    )
    with patch(model):
        outputs = model(**batch())
        assert torch.equal(outputs.logits, expected.logits)
        assert torch.equal(outputs.loss, expected.loss)
        assert torch.equal(model.train().generate(prompt, max_new_tokens=4), text)
        assert inspect.signature(model.forward) == signature


def test_a_copy_has_its_own_weights_and_shares_the_patch():
    with patch(model := tiny()):
        other = copy.deepcopy(model)
        _, gradients = step(other)
        assert is_fused(other)
        assert all(one.grad is None for one in model.parameters())
    assert not is_fused(other)
    assert_alike(gradients, step(model)[1])


def test_saved_files_need_no_tvmops(tmp_path):
    model = tiny(dtype=torch.bfloat16)
    with patch(model, linear=True):
        model.save_pretrained(tmp_path)
        torch.save(model, whole := io.BytesIO())
    assert b"tvmops." not in whole.getvalue()
    assert "tvmops" not in (tmp_path / "config.json").read_text()
    whole.seek(0)
    for loaded in (torch.load(whole, weights_only=False), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert type(loaded.lm_head) is torch.nn.Linear
        assert torch.equal(loaded.train()(**batch()).logits, model(**batch()).logits)


def test_a_head_that_is_exchanged_later():
    with patch(model := tiny()):
        model.lm_head = torch.nn.Linear(32, CLASSES)
        assert is_fused(model)
    assert type(model.lm_head) is torch.nn.Linear


@pytest.mark.parametrize("is_patched_first", [True, False])
def test_accelerate_s_mixed_precision(is_patched_first):
    accelerate = require_module("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    model, accelerator = tiny(), accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    patched = patch(model) if is_patched_first else None
    model = accelerator.prepare(model)
    accelerate.state.AcceleratorState._reset_state(True)
    with patched or patch(model):
        outputs, found = step(model)
        assert (outputs.logits.dtype, is_fused(model)) == (torch.float32, True)
    expected, gradients = step(model)
    with patch(model):
        assert step(accelerator.unwrap_model(model, keep_fp32_wrapper=False))[0].loss.isfinite()
    assert expected.logits.requires_grad
    assert_alike(found, gradients, 2e-2)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("llama", "inductor"), ("gemma2", "aot_eager"), ("bart", "aot_eager"), ("granite", "aot_eager")],
)
def test_torch_compile(kind, backend):
    torch.compiler.reset()
    model = tiny(kind, use_cache=False, **({"dropout": 0.0} if kind == "bart" else {}))
    expected, gradients = step(model)
    with patch(model) as patched:
        compiled = torch.compile(model, backend=backend, fullgraph=kind != "bart")
        step(compiled)
        with torch.compiler.set_stance("fail_on_recompile"), watching_logits() as watch:
            outputs, found = step(compiled)
    assert runs(patched, "the head of")
    assert not watch.made
    with pytest.raises(tvmops.Error, match="keep_logits=True"):
        outputs.logits.sum()
    torch.testing.assert_close(outputs.loss, expected.loss)
    assert_alike({name.removeprefix("_orig_mod."): one for name, one in found.items()}, gradients)
    if backend != "inductor":
        assert isinstance(step(compiled)[0].logits, torch.Tensor)


@pytest.mark.parametrize("is_cast", [False, True])
def test_linear_layers_in_a_half_type(is_cast):
    _, gradients = step(copy.deepcopy(model := tiny("qwen2").bfloat16()).float())
    model = model.float() if is_cast else model
    with (
        patch(model, linear=True) as patched,
        torch.profiler.profile() as profile,
        torch.autocast("cpu", enabled=is_cast),
    ):
        _, found = step(model)
    assert runs(patched, "the linear layers") == 7
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}
    assert_alike({name: one.float() for name, one in found.items()}, gradients, 3e-2)


def test_nothing_is_left_in_silence():
    layer, classifier = (
        torch.nn.Linear(2, 2),
        transformers.AutoModelForSequenceClassification.from_config(tiny().config),
    )
    with our_warnings() as texts, patch(layer, classifier) as patched, patch(layer, model := tiny(), linear=True):
        layer(torch.ones(2))
        model(batch()["input_ids"])
    reasons = [
        "no model of transformers",
        "no language-model head",
        "half types",
        "without being given its labels",
        "half",
    ]
    assert [reason in text for reason, text in zip(reasons, texts, strict=True)] == [True] * 5
    assert "left the head of Linear, as it holds no model of transformers" in str(patched)


def test_a_bad_label_gives_the_original_s_error():
    with patch(model := tiny()), our_warnings() as texts, pytest.raises(IndexError, match="out of bounds"):
        model(**batch() | {"labels": torch.full((3, 11), CLASSES)})
    assert "expected a class from 0 to 262" in texts[0]


def test_private_hooks_that_are_not_as_expected(monkeypatch):
    require_module("trl")
    from trl.trainer import distillation_trainer, utils

    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight): ...

    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Changed)
    monkeypatch.delattr(distillation_trainer, "ChunkedDivergenceFunction")
    monkeypatch.setattr(transformers.Trainer, "_clip_grad_norm", lambda self, model, limit: 0)
    with our_warnings() as texts, patch() as patched:
        assert utils._ChunkedLogProbFunction is Changed
    assert len(texts) == str(patched).count("left the") == 3
    assert "takes (self, model, limit) in this version" in texts[0]


def test_bad_arguments():
    with pytest.raises(TypeError, match="patch: a model is a list; expected a torch"):
        patch([tiny()])
    with pytest.raises(TypeError, match="patch: linear is str"):
        patch(linear="yes")


def test_it_imports_no_library_that_the_program_has_not():
    done = python("import sys, tvmops; tvmops.torch.patch(); assert not {'transformers', 'trl'} & set(sys.modules)")
    assert "was given no model" in done.stderr
