"""The Async trainers as a whole. Functions named `on_...` run in worker processes."""

import inspect

import pytest
import torch
from transformers import TrainerCallback

import thinwire
from tests.hf.trainers import KINDS, bits_of, build, dataset, every_kind, outcome
from tests.support import tiny
from tests.support.ranks import noise
from thinwire.errors import InputError, ThinwireWarning
from thinwire.hf.trainer import ThinwireMixin


def on_comparing_with_a_plain_loop(rank, folder, given):
    model, twin, rows = tiny.model("llama"), tiny.model("llama"), dataset("plain")
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    extra = {}
    # Ties are zero, since coins follow the order of the parameters, which the Trainer regroups.
    if given:
        lion = thinwire.Lion(model.parameters(), 1e-3, (0.9, 0.95), ties="zero")
        extra["optimizers"] = (lion, torch.optim.lr_scheduler.LambdaLR(lion, lambda step: 1 - step / 6))
    else:
        options |= {"adam_beta2": 0.95, "optim_args": "ties=zero"}
    build("plain", folder, model=model, extra=extra, weight_decay=0, **options).train()

    optimizer = thinwire.Lion(twin.parameters(), betas=(0.9, 0.95), ties="zero")
    for step in range(6):
        optimizer.zero_grad()
        for start in (8 * step + 2 * rank, 8 * step + 4 + 2 * rank):
            tokens = torch.tensor(rows[start : start + 2]["input_ids"])
            twin(input_ids=tokens, labels=tokens, num_items_in_batch=60).loss.backward()
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 6)
        optimizer.step()
    assert (
        bits_of(model.parameters()) == bits_of(twin.parameters()) != bits_of(tiny.model("llama").parameters())
    )


@pytest.mark.parametrize("given", [False, True])
def test_it_equals_the_plain_loop_with_its_own_optimizer_or_a_given_one(pair, tmp_path, given):
    pair(on_comparing_with_a_plain_loop, tmp_path, given)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
        )
        self.layers[0].bias.requires_grad_(False)
        self.dtypes, self.overflow_at = [], None

    def forward(self, x, labels):
        guess = self.layers(x)
        self.dtypes.append(guess.dtype)
        return {
            "loss": (guess - labels).square().mean() * (1e38 if len(self.dtypes) == self.overflow_at else 1)
        }


def regression(rank, folder, **options):
    torch.manual_seed(rank)
    rows = [{"x": noise(4, seed=row), "labels": torch.ones(1)} for row in range(60)]
    return build("plain", folder, model=Regression(), data=rows, extra={"eval_dataset": rows}, **options)


def on_buffers_and_autocast(rank, folder, options):
    trainer = regression(rank, folder, bf16=True, eval_strategy="steps", eval_steps=4, **options)
    states = []

    class NotesWeights(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            states.append(bits_of(trainer.model.state_dict().values()))

    trainer.add_callback(NotesWeights())
    trainer.train()
    assert set(trainer.model.dtypes) == {torch.bfloat16}
    assert not any(
        isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in trainer.model_wrapped.modules()
    )
    assert (trainer.model_wrapped is not trainer.model) == bool(options)
    return states, bits_of(trainer.model.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"torch_compile": True, "torch_compile_backend": "eager"}], ids=str)
def test_autocast_stays_ddp_goes_and_frozen_weights_and_buffers_are_synced(pair, tmp_path, options):
    first, second = pair(on_buffers_and_autocast, tmp_path, options)
    assert first == second and first[0]


def on_overflowing(rank, folder, resume):
    trainer = regression(rank, folder, save_strategy="steps", save_steps=3)
    trainer.model.overflow_at = 2 if rank == 1 and not resume else None
    accelerator = trainer.accelerator  # as it is with fp16=True on a GPU
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=64.0), True
    accelerator.state._mixed_precision = "fp16"
    try:
        trainer.train(resume)
    finally:
        accelerator.state._mixed_precision = "no"
    return accelerator.scaler.get_scale(), trainer.optimizer.optimizer.steps, outcome(trainer)[0]


def test_an_overflow_on_one_worker_skips_the_step_and_halves_the_scale_on_both(pair, tmp_path):
    first, second = pair(on_overflowing, tmp_path, None)
    assert first == second and first[:2] == (32.0, 5)
    assert pair(on_overflowing, tmp_path, str(tmp_path / "checkpoint-3")) == (first, second)


@every_kind
def test_the_arguments_are_the_parents_and_every_hook_exists_there(kind):
    parent, ours, _ = KINDS[kind]
    *inherited, group, own_data, balance = inspect.signature(ours).parameters.values()
    assert inherited == list(inspect.signature(parent).parameters.values())
    assert (group.name, own_data.name, balance.name) == ("group", "own_data", "balance")
    hooks = [name for name in vars(ThinwireMixin) if callable(getattr(ours, name)) and name[0] != "_"]
    assert hooks and all(hasattr(parent, name) for name in hooks)


class Signum:
    """A direction from outside the package, whose state has names of its own."""

    def init(self, param, settings):
        return {"velocity": torch.zeros_like(param)}

    def propose(self, param, grad, state, settings):
        return state["velocity"] * 0.5 + grad

    def commit(self, param, grad, state, settings):
        state["velocity"].mul_(0.5).add_(grad)


def on_an_outside_direction(rank, folder, how):
    def run(checkpoint, **options):
        model, keywords = tiny.model(), {"direction": Signum(), "lr": 1e-3}
        given = (thinwire.VotingOptimizer, keywords)
        if how == "optimizers":
            given = (thinwire.VotingOptimizer(model.parameters(), **keywords), None)
        trainer = build("plain", folder, model=model, extra={how: given}, max_grad_norm=0, **options)
        trainer.train(checkpoint)
        velocities = [state["velocity"] for state in trainer.optimizer.state.values()]
        return bits_of(model.parameters()), bits_of(velocities)

    unbroken = run(None, save_strategy="steps", save_steps=4)
    assert run(str(folder / "checkpoint-4"), optim_args="overlap=True") == unbroken
    return unbroken


@pytest.mark.parametrize("how", ["optimizers", "optimizer_cls_and_kwargs"])
def test_an_outside_direction_trains_and_resumes(pair, tmp_path, how):
    (weights, velocities), (other_weights, other_velocities) = pair(on_an_outside_direction, tmp_path, how)
    assert weights == other_weights != bits_of(tiny.model().parameters()) and velocities != other_velocities


def test_lion_is_built_from_the_arguments_and_says_which_it_ignores(tmp_path):
    with pytest.warns(ThinwireWarning, match="ddp_bucket_cap_mb has no effect"):
        trainer = build(
            "plain", tmp_path, ddp_bucket_cap_mb=5, optim="sgd", optim_args="ties=zero, check_every=7"
        )
    with pytest.warns(ThinwireWarning, match="optim=sgd has no effect"):
        lion = trainer.create_optimizer()
    assert (type(lion), lion.ties, lion.check_every) == (thinwire.Lion, "zero", 7)
    settings = [(group["lr"], group["betas"], group["weight_decay"]) for group in lion.param_groups]
    assert settings == [(1e-3, (0.9, 0.99), 0.1), (1e-3, (0.9, 0.99), 0.0)]
    with pytest.raises(InputError, match="optim_args takes"):
        build("plain", tmp_path, optim_args="eps=1").create_optimizer()
