"""`patch` fuses the heads of real architectures, and gives unusual ones back with the right values."""

import pytest
import torch
import torch.nn.functional as F

import tvmops
from language_models import CLASSES, assert_alike, our_warnings, runs, step, tiny, transformers, watching_logits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:tvmops")]

_PLAIN = (
    "bart bloom codegen falcon gemma glm4 gpt2 gpt_bigcode gpt_neox gptj llama mistral mixtral olmo2 opt phi phi3 "
    "qwen2 qwen2_moe qwen3 smollm3 stablelm starcoder2"
)
ARCHITECTURES = {
    **{kind: {} for kind in _PLAIN.split()},
    "codegen": {"n_head": 4},
    "cohere": {"logit_scale": 0.4},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 3.0},
    "hyperclovax": {"logits_scaling": 3.0},
}


def assert_fused(model, **further):
    with watching_logits() as stock:
        expected, gradients = step(model, **further)
    with tvmops.torch.patch(model) as patched, watching_logits() as ours:
        outputs, found = step(model, **further)
    assert (stock.made, ours.made, runs(patched, "the head of")) == (True, False, 1)
    torch.testing.assert_close(outputs[0], expected[0], rtol=1e-5, atol=0)
    assert (len(outputs), outputs[1].shape, outputs[1].dtype) == (len(expected), expected[1].shape, expected[1].dtype)
    assert_alike(found, gradients)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_causal_model_makes_no_logits(kind):
    assert_fused(tiny(kind, **ARCHITECTURES[kind]))


@pytest.mark.parametrize(
    "further",
    [{"num_items_in_batch": torch.tensor(40)}, {"return_dict": False}, {"shift_labels": torch.ones(3, 11).long()}],
    ids=lambda one: next(iter(one)),
)
def test_the_options_of_a_call(further):
    assert_fused(tiny(), **further)


def test_other_models_with_a_head():
    assert_fused(tiny("bert", auto=transformers.AutoModelForMaskedLM))


def test_the_loss_function_of_tvmops():
    model = tiny()
    model.loss_function = tvmops.torch.transformers.ForCausalLMLoss
    expected, gradients = step(model)
    with tvmops.torch.patch(model) as patched:
        outputs, found = step(model)
    assert runs(patched, "the head of") == 1
    torch.testing.assert_close(outputs.loss, expected.loss)
    assert_alike(found, gradients)


def with_head(
    after, loss=lambda logits, labels: F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten())
):
    """A model that applies `after` to its logits."""

    class Odd(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = after(self.lm_head(self.model(input_ids).last_hidden_state))
            return loss(logits, labels), logits

    torch.manual_seed(0)
    return Odd(tiny().config).train()


@pytest.mark.parametrize(
    "after",
    [
        lambda z: 0.5 * (z * 40).tanh() / 0.1,
        lambda z: z[..., : CLASSES + 5][:, :][...].contiguous().to(dtype=torch.float32, device=z.device),
        lambda z: z.view((-1, z.size(-1))).float().reshape(len(z), z.shape[1], -1),
    ],
    ids=["cap", "slices", "view"],
)
def test_what_can_be_put_off(after):
    assert_fused(with_head(after))


def test_a_head_that_is_padded_and_a_loss_with_options():
    weight = torch.rand(200)
    loss = torch.nn.CrossEntropyLoss(weight, ignore_index=5, reduction="sum", label_smoothing=0.1)
    assert_fused(with_head(lambda z: z[:, :-1, :200], lambda z, y: loss(z.reshape(-1, 200), y[:, 1:].flatten() % 200)))


def test_rows_that_a_mask_picks():
    assert_fused(with_head(lambda z: z, lambda z, y: F.cross_entropy(z[y > 100], y[y > 100])))


def masked_in_place(logits):
    earlier, view = logits * 2, logits[..., :3]
    logits[:, :, 1] = -5.0
    view.mul_(3)
    return logits + earlier


def hooked():
    model = tiny()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * logits.sigmoid())
    return model


def with_own_loss():
    model = tiny()
    model.loss_function = lambda logits, labels, **_: logits.square().mean()
    return model


def with_adapted_head():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))


def with_own_layer():
    class Normed(torch.nn.Linear):
        def forward(self, x):
            return F.linear(x, F.normalize(self.weight))

    model = tiny()
    model.lm_head = Normed(32, CLASSES, bias=False)
    return model


def with_z_loss(logits, labels):
    return F.cross_entropy(logits.view(-1, CLASSES), labels.flatten()) + logits.logsumexp(-1).square().mean()


UNUSUAL = {
    "uses its logits in setitem": lambda: with_head(masked_in_place),
    "uses its logits in mul": lambda: with_head(lambda z: z * torch.linspace(1, 2, CLASSES)),
    "uses its logits in getitem": lambda: with_head(lambda z: z[..., torch.arange(CLASSES).flip(0)]),
    "uses its logits in tanh": lambda: with_head(lambda z: torch.tanh(torch.tanh(z))),
    "uses its logits in logsumexp": lambda: with_head(lambda z: z, with_z_loss),
    "uses its logits in cross_entropy": lambda: with_head(
        lambda z: z, lambda z, y: F.cross_entropy(z.view(-1, CLASSES), torch.full((y.numel(), CLASSES), 0.1))
    ),
    "uses its logits in add": with_adapted_head,
    "has hooks": hooked,
    "a loss_function of its own": with_own_loss,
    "a Normed with a forward of its own": with_own_layer,
}


@pytest.mark.parametrize("reason", UNUSUAL)
def test_an_unusual_head_keeps_its_values_and_warns_once(reason):
    model = UNUSUAL[reason]()
    expected, gradients = step(model)
    with our_warnings() as texts, tvmops.torch.patch(model) as patched:
        outputs, found = [step(model) for _ in range(2)][-1]
    assert len(texts) == 1
    assert reason in texts[0]
    assert "the original ran 2 times, as" in str(patched)
    torch.testing.assert_close(outputs[0], expected[0], rtol=1e-5, atol=0)
    assert torch.equal(outputs[1], expected[1])
    assert_alike(found, gradients)
