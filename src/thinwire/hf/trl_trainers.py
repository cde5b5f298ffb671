"""TRL's trainers, voting."""

from trl import DPOTrainer, SFTTrainer

from thinwire.hf.trainer import ThinwireMixin, with_parent_signature


@with_parent_signature
class AsyncSFTTrainer(ThinwireMixin, SFTTrainer):
    """`trl.SFTTrainer`, with Distributed Lion in place of DDP. It takes the same arguments.

    With `peft_config=`, pass no optimizer: one built beforehand cannot hold the adapters.
    With `group=`, a `thinwire.ElasticGroup`, training goes on when workers die, leave or join.
    """


@with_parent_signature
class AsyncDPOTrainer(ThinwireMixin, DPOTrainer):
    """`trl.DPOTrainer`, with Distributed Lion in place of DDP. It takes the same arguments.

    With `peft_config=`, pass no optimizer: one built beforehand cannot hold the adapters.
    With `group=`, a `thinwire.ElasticGroup`, training goes on when workers die, leave or join.
    """
