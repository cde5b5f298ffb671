"""TRL's trainers, with thinwire's optimizers in place of DDP."""

from trl import DPOTrainer, SFTTrainer

from thinwire.hf.trainer import ThinwireMixin, with_parent_signature


@with_parent_signature
class AsyncSFTTrainer(ThinwireMixin, SFTTrainer):
    """`trl.SFTTrainer` for slow links. It takes that class's arguments, and those that `AsyncTrainer` adds.

    With `peft_config=`, pass no optimizer: one that was built beforehand cannot hold the adapters.
    """


@with_parent_signature
class AsyncDPOTrainer(ThinwireMixin, DPOTrainer):
    """`trl.DPOTrainer` for slow links. It takes that class's arguments, and those that `AsyncTrainer` adds.

    All workers get the first one's reference model. With `peft_config=`, pass no optimizer.
    As in TRL, `precompute_ref_log_probs` needs a disk that all workers share.
    """
