"""The Async trainers. Functions named `on_...` run on both workers of the pair."""

import contextlib
import inspect
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback

import thinwire
from tests.hf.trainers import KINDS, bits_of, build, dataset, every_kind, outcome
from tests.support import tiny
from tests.support.fleet import free_address
from tests.support.ranks import noise
from thinwire.elastic.membership import protocol as membership
from thinwire.errors import ExchangeError, InputError, MismatchError, ThinwireWarning


class Collectives(TrainerCallback):
    """Counts what Gloo itself runs between the ends of steps, whoever asked for it."""

    def __init__(self):
        self.marks = []

    def on_step_end(self, *args, **kwargs):
        self.marks.append(dist.group.WORLD._get_sequence_number_for_group())

    @property
    def counts(self):
        return torch.tensor(self.marks).diff().tolist()


def on_counting(rank, kind, folder, votes, streamed):
    counter, data = Collectives(), dataset(kind).to_iterable_dataset() if streamed else None
    options = {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "all"}
    model = tiny.model(seed=rank if votes else 0)
    trainer = build(
        kind, folder, votes=votes, model=model, data=data, extra={"callbacks": [counter]}, **options
    )
    trainer.train()
    weights = bits_of(
        [*trainer.model.parameters(), *getattr(trainer, "ref_model", trainer.model).parameters()]
    )
    return counter.counts, weights, trainer.state.log_history[0]


@every_kind
@pytest.mark.parametrize("streamed", [False, True])
def test_the_vote_is_the_only_collective_and_a_log_adds_one(pair, kind, streamed, tmp_path):
    (counts, weights, log), (_, other_weights, _) = pair(on_counting, kind, tmp_path, True, streamed)
    assert counts[:2] == counts[3:] == [1, 1] and counts[2] == 2
    assert weights == other_weights
    assert log["members"] == 2 and log["seconds_waited"] > 0 and log["skipped_steps"] == 0


def on_logging_without_learning(rank, kind, folder, votes):
    options = {"learning_rate": 0.0, "include_num_input_tokens_seen": "all", "max_steps": 7}
    counter, model = Collectives(), tiny.model("llama")
    trainer = build(kind, folder, votes=votes, model=model, extra={"callbacks": [counter]}, **options)
    if kind == "dpo":
        trainer.ref_model.load_state_dict(tiny.model(seed=3).state_dict())
    trainer.train()
    return trainer.state.log_history, counter.counts


@every_kind
def test_the_logs_are_those_of_the_parent_trainer_plus_traffic(pair, kind, tmp_path):
    (ours, _), _ = pair(on_logging_without_learning, kind, tmp_path, True)
    (theirs, counts), _ = pair(on_logging_without_learning, kind, tmp_path, False)
    assert min(counts) > 1  # so the count above does see the collectives that it rules out
    for our_log, their_log in zip(ours, theirs, strict=True):
        assert [name for name in our_log if name in their_log] == list(their_log)
        for name, value in their_log.items():
            if "num_" in name or name == "total_flos":
                assert our_log[name] == value
            elif not any(word in name for word in ("grad_norm", "runtime", "per_second")):
                assert our_log[name] == pytest.approx(value, rel=0.02, abs=0.01), name
    assert 1 < ours[1]["bits_per_param_step"] < 1.05 and ours[-1]["bytes_sent"] > ours[1]["bytes_sent"] > 0


def on_counting_under_local_sgd(rank, folder):
    counter, options = Collectives(), {"optim_args": "optimizer=local_sgd,sync_interval=50"}
    build("plain", folder, extra={"callbacks": [counter]}, **options).train()
    return counter.counts


def test_between_rounds_of_local_sgd_only_a_log_waits(pair, tmp_path):
    assert pair(on_counting_under_local_sgd, tmp_path) == ([0, 0, 1, 0, 0],) * 2


def on_logging_a_long_name(rank, folder):
    trainer = build("sft", folder, max_steps=3)
    trainer._metrics["train"]["both"].append(rank)
    if rank == 1:
        trainer._metrics["train"]["x" * 3000].append(7)
    trainer.train()
    return [trainer.state.log_history[0][name] for name in ("both", "x" * 3000)]


def test_metrics_that_outgrow_the_gather_still_arrive(pair, tmp_path):
    assert pair(on_logging_a_long_name, tmp_path) == ([0.5, 7],) * 2


class LogsAtStep2(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_log |= state.global_step == 2


class HalvesGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        for param in model.parameters():
            param.grad.mul_(0.5)


@pytest.mark.parametrize(
    ("options", "callback"),
    [
        ({"max_grad_norm": 0}, LogsAtStep2),
        ({"max_grad_norm": 0, "logging_strategy": "epoch"}, LogsAtStep2),
        ({"max_grad_norm": 0}, HalvesGradients),
        ({"max_grad_norm": 0.01}, LogsAtStep2),
        ({"max_grad_norm": 100.0}, LogsAtStep2),
    ],
)
def test_the_passes_that_are_spared_change_no_weight_and_no_log(tmp_path, options, callback):
    def run(votes):
        model = tiny.model()
        extra = {"optimizers": (thinwire.Lion(model.parameters(), 1e-3), None), "callbacks": [callback()]}
        trainer = build("plain", tmp_path, votes=votes, model=model, extra=extra, max_steps=4, **options)
        trainer.train()
        logs = [(log["step"], log["loss"], log["grad_norm"]) for log in trainer.state.log_history[:-1]]
        return outcome(trainer), logs, trainer.state.total_flos

    ours = run(votes=True)
    assert ours == run(votes=False) and all(ours)


@pytest.mark.parametrize(("bound", "expected"), [(0, [2, 0]), (100.0, [6, 0]), (0.01, [6, 6])])
def test_gradients_are_measured_and_scaled_only_when_it_matters(tmp_path, bound, expected):
    model = tiny.model()
    trainer = build("plain", tmp_path, model=model, max_grad_norm=bound)
    with (
        mock.patch("torch.nn.utils.get_total_norm", wraps=torch.nn.utils.get_total_norm) as measure,
        mock.patch(
            "torch.nn.utils.clip_grads_with_norm_", wraps=torch.nn.utils.clip_grads_with_norm_
        ) as scale,
        mock.patch.object(model, "num_parameters", wraps=model.num_parameters) as count,
    ):
        trainer.train()
    assert [measure.call_count, scale.call_count] == expected and count.call_count == 2


@pytest.mark.parametrize("elastic", [False, True])
@pytest.mark.parametrize("end", [{"max_steps": 3}, {"max_steps": -1, "num_train_epochs": 0.1}], ids=str)
def test_a_finished_run_resumes_without_a_step(tmp_path, monkeypatch, elastic, end):
    monkeypatch.setattr(membership, "_LISTEN_SECONDS", 0.0)

    def run(resume, **options):
        with contextlib.ExitStack() as stack:
            extra = {}
            if elastic:
                stack.callback(AcceleratorState._reset_state, True)
                extra["group"] = stack.enter_context(
                    thinwire.ElasticGroup(free_address(), rank=0, world_size=1)
                )
            trainer = build("plain", tmp_path, extra=extra, save_strategy="steps", **options)
            return trainer.train(resume).global_step, trainer.optimizer.optimizer.steps, outcome(trainer)

    first = run(None, **end)
    assert first[:2] == (3, 3) and run(True, **end) == first
    assert run(True, max_steps=4)[:2] == (4, 4)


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

    class Witness(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            states.append(bits_of(trainer.model.state_dict().values()))

    trainer.add_callback(Witness())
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


def on_forgetting_use_cpu(rank, folder):
    with pytest.warns(ThinwireWarning, match="use_cpu=True is set"):
        trainer = build("sft", folder, use_cpu=False, model=tiny.model(seed=rank))
    trainer.train()
    assert (trainer.args.process_index, trainer.args.world_size) == (rank, 2)
    return outcome(trainer)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the fault needs a machine without one")
def test_workers_on_cpu_find_each_other_without_use_cpu(pair, tmp_path):
    first, second = pair(on_forgetting_use_cpu, tmp_path)
    assert first[0] == second[0] and first[1] != second[1]


def on_sharing_a_gpu(folder):
    """Gloo poses as NCCL, and both workers name one card."""
    args = KINDS["plain"][2](str(folder), use_cpu=True)
    first = dist.group.WORLD
    with (
        mock.patch.object(dist, "get_backend", side_effect=["nccl", "gloo"]),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=mock.Mock(uuid="card")),
    ):
        trainer = KINDS["plain"][1](tiny.model(), args)
    return dist.group.WORLD is not first, trainer.accelerator.gather(torch.tensor([dist.get_rank()])).tolist()


@pytest.mark.slow
def test_workers_that_share_a_gpu_start_their_group_again(crowd, tmp_path):
    crowd.found(2, on_sharing_a_gpu, tmp_path)
    assert crowd.results() == ((True, [0, 1]),) * 2


class AtStep2(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2 and args.process_index == 1:
            self.action(control)


def on_stopping_alone(rank, folder):
    stop = AtStep2(lambda control: setattr(control, "should_training_stop", True))
    with pytest.raises(MismatchError, match="worker 1 is in the end of training"):
        build("plain", folder, extra={"callbacks": [stop]}).train()


def on_freezing(rank, folder):
    trainer = build("plain", folder, ddp_timeout=3, extra={"callbacks": [AtStep2(lambda _: time.sleep(6))]})
    dist.monitored_barrier(timeout=timedelta(seconds=60))
    with pytest.raises(ExchangeError, match="step 3 was not applied") as caught:
        trainer.train()
    return str(caught.value)


@pytest.mark.slow
def test_a_worker_that_stops_or_freezes_causes_a_timely_error(pair, tmp_path):
    pair(on_stopping_alone, tmp_path)
    try:
        assert "did not answer in time" in pair(on_freezing, tmp_path)[0]
    finally:
        pair.stop()  # its process group is broken


@every_kind
def test_one_process_trains_and_tensorboard_shows_the_traffic(kind, tmp_path):
    trainer = build(kind, tmp_path, max_steps=12, learning_rate=3e-3, report_to="tensorboard")
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    assert {"train/bytes_sent", "train/bits_per_param_step", "train/seconds_waited"} <= set(
        events.Tags()["scalars"]
    )
    losses = [event.value for event in events.Scalars("train/loss")]
    assert losses[-1] < losses[0] and trainer.optimizer.optimizer.steps == 12


@every_kind
def test_the_arguments_are_the_parents_and_every_hook_exists_there(kind):
    parent, ours, _ = KINDS[kind]
    *inherited, group = inspect.signature(ours).parameters.values()
    assert inherited == list(inspect.signature(parent).parameters.values()) and group.name == "group"
    own = {"_check_optimizer", "_meet_the_others", "_sync_buffers", "_begin_counting", "_gathering_nothing"}
    own |= {"_merged_tokens", "_count_from", "_count_step", "_own_counts", "_share_counts", "_add_up"}
    own |= {"_own_weights", "_end_the_round", "_completed", "_check_overlap"}
    own |= {"_writing", "_write_checkpoint", "_write_files", "_write_worker_state", "_write_trainer_state"}
    own |= {"_record", "_saved_position", "_pass", "_is_finished", "_without_unused_columns"}
    own |= {"_find_best", "_logged_metrics"}
    mixins = [base for base in ours.__mro__ if base.__module__.startswith("thinwire")]
    hooks = {name for base in mixins for name, value in vars(base).items() if callable(value)}
    assert {name for name in hooks if not hasattr(parent, name)} == {*own, "_merge_metrics"}


def test_optimizers_that_cannot_work_are_refused(tmp_path):
    model = tiny.model()
    with pytest.raises(InputError, match="with AdamW the workers would never meet"):
        build(
            "plain",
            tmp_path,
            model=model,
            extra={"optimizers": (torch.optim.AdamW(model.parameters()), None)},
        )
    with pytest.raises(InputError, match="with SGD"):
        build("plain", tmp_path, extra={"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}).train()
    with pytest.raises(InputError, match=r"misses 2 trainable parameters, such as .*lora_A"):
        build(
            "sft",
            tmp_path,
            model=model,
            lora=True,
            extra={"optimizers": (thinwire.Lion(model.parameters()), None)},
        )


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
