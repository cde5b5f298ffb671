"""A run whose best model is known."""

from pathlib import Path

from transformers import TrainerCallback

from tests.hf.trainers import bits_of, build, dataset

SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = {**SAVING, "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(63) + b"\1")


class BestAtStep3(TrainerCallback):
    """Finds the third step best, which lies between two saves and inside a round."""

    def on_evaluate(self, args, state, control, *, metrics, model, **kwargs):
        metrics["eval_loss"] = state.log_history[-1]["eval_loss"] = 1.0 + abs(state.global_step - 3)
        if state.global_step == 3:
            self.weights = bits_of(model.parameters())


class AfterLastSave(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_save(self, args, state, control, **kwargs):
        if state.global_step == 6:
            self.action(Path(args.output_dir, "checkpoint-3"))


def best_of(folder, after_last_save, *, lora=False, **extra):
    best, kind = BestAtStep3(), "sft" if lora else "plain"
    extra |= {
        "callbacks": [best, AfterLastSave(after_last_save)],
        "eval_dataset": dataset(kind).select(range(2)),
    }
    options = {"optim_args": "optimizer=local_sgd,sync_interval=5", "save_total_limit": 1, **BEST}
    trainer = build(kind, folder, lora=lora, extra=extra, save_on_each_node=True, **options)
    trainer.train()
    assert bits_of(trainer.model.parameters()) == best.weights
    return best.weights
