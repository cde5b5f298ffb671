"""SFT and DPO on machines that differ. Functions named `on_...` run in worker processes."""

import math

import pytest
import torch
from datasets import Dataset

import thinwire
from tests.hf.trainers import bits_of, build, dataset
from tests.support.onlooker import HoldsBack, logs_by_name_and_step
from thinwire.errors import MismatchError


def in_half_precision(kind, folder, group, **options):
    """The first worker gets fp16 by hand, since Accelerate makes no scaler on a CPU. The other has bf16."""
    options |= {"per_device_train_batch_size": 1 + group.rank, "bf16": group.rank == 1}
    trainer = build(kind, folder, extra={"group": group, **options.pop("extra", {})}, **options)
    if group.rank == 0:
        accelerator, trainer.args.fp16 = trainer.accelerator, True
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=64.0), True
        accelerator.state._mixed_precision = "fp16"
    return trainer


def many_rows(kind):
    """So many that no member's lane comes to their end."""
    answers = {"completion": " yes"} if kind == "sft" else {"chosen": " yes", "rejected": " no"}
    return Dataset.from_list([{"prompt": f"{number}?", **answers} for number in range(200)])


def on_own_pace(kind, folder, resume=None):
    with thinwire.ElasticGroup.from_env() as group:
        holder, dtypes, rows = HoldsBack(group, folder / "sign", 3), set(), []
        options = {"optim_args": "optimizer=streaming", "logging_steps": 1, "max_length": 64}
        options |= {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 2}
        options |= {"save_strategy": "steps", "save_steps": 4}
        extra = {"callbacks": [holder], "eval_dataset": dataset(kind).select(range(4))}
        trainer = in_half_precision(kind, folder / "out", group, data=many_rows(kind), extra=extra, **options)
        layer, step = trainer.model.transformer.h[0].mlp.c_fc, trainer.training_step
        layer.register_forward_hook(lambda layer, _, out: dtypes.add(out.dtype))

        def noting(model, inputs, *args):
            pairs = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
            rows.extend(tuple(ids[mask.bool()].tolist()) for ids, mask in pairs)
            return step(model, inputs, *args)

        trainer.training_step, before = noting, bits_of(trainer.model.state_dict().values())
        trainer.train(resume)
        weights = bits_of(trainer.model.state_dict().values())
        assert weights != before
        return weights, holder.seen, dtypes, rows, logs_by_name_and_step(trainer.state)


@pytest.mark.parametrize(
    ("kind", "starts"), [("sft", [1]), pytest.param("dpo", [1, 5], marks=pytest.mark.slow)]
)
def test_members_with_other_batches_in_fp16_and_bf16_go_at_their_own_pace(crowd, tmp_path, kind, starts):
    for first in starts:
        resume = str(tmp_path / "out" / "checkpoint-4") if first == 5 else None
        crowd.found(2, on_own_pace, kind, tmp_path, resume)
        weights, seen, dtypes, rows, logged = zip(*crowd.results(), strict=True)
        assert weights[0] == weights[1] and seen == (list(range(first, 7)),) * 2
        assert dtypes == ({torch.float16}, {torch.bfloat16})
        assert all(rows) and len(set(rows[0] + rows[1])) == len(rows[0] + rows[1])
        for name in ("eval_loss", "eval_mean_token_accuracy"):
            assert logged[0][name] == logged[1][name] and list(logged[0][name]) == [4, 6]
        assert all(0 < loss < math.inf for own in logged for loss in own["loss"].values())


def on_voting(folder):
    with thinwire.ElasticGroup.from_env() as group, pytest.raises(MismatchError) as caught:
        in_half_precision("plain", folder, group).train()
    return str(caught.value)


def test_under_a_vote_fp16_cannot_go_beside_bf16(crowd, tmp_path):
    crowd.found(2, on_voting, tmp_path)
    assert all("fp16" in message for message in crowd.results())
