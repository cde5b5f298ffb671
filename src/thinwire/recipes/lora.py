"""What the SFT and DPO recipes share: a 4-bit base with LoRA, held-out rows, and the final export."""

import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import BitsAndBytesConfig

from thinwire.checkpoint import replacing_model
from thinwire.data import Source, Task
from thinwire.data.rows import load_files, load_rows
from thinwire.errors import InputError, warn
from thinwire.recipes import splits
from thinwire.recipes.dealt_stream import Origin
from thinwire.recipes.flags import RecipeFlags, flag
from thinwire.recipes.trainer_run import TrainerRun
from thinwire.train import pretrained as models
from thinwire.train.adapters import lora_config
from thinwire.train.run_record import MERGED_MODEL

STACK_EXCHANGE = "lvwerra/stack-exchange-paired"
RESULTS = ADAPTER, MERGED = "final_checkpoint", MERGED_MODEL
_PLAIN_CHAT = (
    "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}"
    "{{ eos_token if m['role'] == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@dataclass
class LoraFlags(RecipeFlags):
    dataset_name: str | None = flag(STACK_EXCHANGE, "A hub data set, in place of files.")
    subset: str | None = flag(None, "The hub data set's data folder.")
    split: str = flag("train", "The hub data set's split.")
    size_valid_set: int = flag(4000, "The rows to hold out, if there is no validation data.")
    streaming: bool | None = flag(
        None, "Read the data while training. By default, for hub data with --max_steps."
    )
    shuffle_buffer: int = flag(5000, "The rows of a stream that are shuffled at a time.")
    load_in_4bit: bool = flag(True, "Quantize the frozen base to 4 bits (NF4).")
    lora_r: int = flag(8, "LoRA's rank.")
    lora_alpha: float = flag(16.0, "LoRA's scale.")
    lora_dropout: float = flag(0.05, "LoRA's dropout.")
    lora_target_modules: list[str] | None = flag(
        None, "Layers to adapt. (default: q_proj v_proj, or the model's own)"
    )


def load_splits(
    run: TrainerRun[Any], task: Task, subset: str, validation_subset: str | None = None
) -> tuple[splits.Rows, Dataset]:
    """The two subsets are folders of the default data set."""
    flags, config = run.flags, run.config
    is_default = flags.dataset_name == STACK_EXCHANGE and not flags.train_file
    streaming = not flags.train_file and config.max_steps > 0 if flags.streaming is None else flags.streaming
    run.record_default("streaming", streaming)
    if not streaming:
        flags.no_effect(["shuffle_buffer"], "the data is not streamed, and so is shuffled whole")

    def read(source: Source, streaming: bool) -> splits.Rows:
        return load_rows(source, task, streaming=streaming, overwrite_cache=flags.overwrite_cache)

    data_dir = flags.subset or (subset if is_default else None)
    source = flags.source(flags.train_file, split=flags.split, data_dir=data_dir)
    training = read(source, streaming)
    origin = Origin(training, functools.partial(load_files, source, task))
    run.check_data(splits.fingerprint(source, training))
    run.check_split(holds_out=not (flags.validation_file or (is_default and validation_subset)))
    if flags.validation_file:
        flags.no_effect(["size_valid_set"], "there is a --validation_file")
        validation = read(flags.source(flags.validation_file), streaming=False)
    elif is_default and validation_subset:
        validation = read(flags.source(None, data_dir=validation_subset), True).take(flags.size_valid_set)
    else:
        count = flags.size_valid_set
        if (rows := splits.count_up_to(training, 2 * count)) < 2 * count:
            count = max(1, rows // 10)
            warn(f"with only {rows} rows, validation gets {count}, not {flags.size_valid_set}")
        (training, validation), origin.held_out = splits.hold_out(training, count), count
    training = splits.endless(training, origin, flags.max_train_samples, config, flags.shuffle_buffer)
    return training, splits.in_memory(splits.first(validation, flags.max_eval_samples))


class LoraModel:
    """A base model by name or folder, or an adapter's folder, which then goes on training."""

    def __init__(self, name: str, run: TrainerRun[Any]) -> None:
        flags, config = run.flags, run.config
        if flags.given.get("do_train") is False or flags.given.get("do_eval") is False:
            raise InputError(
                "this recipe always trains and then evaluates: leave out --do_train and --do_eval"
            )
        run.open_folder(name)
        self._run, self._flags, self._config, name = run, flags, config, models.locate(name)
        self._adapter = name if Path(name, "adapter_config.json").is_file() else None
        self._base = PeftConfig.from_pretrained(name).base_model_name_or_path if self._adapter else name
        has_tokenizer = not self._adapter or Path(name, "tokenizer_config.json").is_file()
        self.tokenizer = models.load_tokenizer(name if has_tokenizer else self._base, **flags.hub_options)
        self.base_config = models.load_config(self._base, **flags.hub_options)
        models.require_vocabulary(self.tokenizer, self.base_config)
        self._dtype = run.dtype_of_weights(flags.dtype or ("bfloat16" if config.bf16 else "float32"))

    def prepare_for(self, rows: Dataset) -> None:
        if not self.tokenizer.chat_template and any(isinstance(value, list) for value in rows[0].values()):
            warn('the tokenizer has no chat template, so messages are written as "role: content" lines')
            self.tokenizer.chat_template = _PLAIN_CHAT

    def load(self) -> PeftModel:
        flags = self._flags
        base = models.load_model(self._base, dtype=self._dtype, **self._quantization(), **flags.hub_options)
        for module in base.modules():
            # On such a CPU, an evaluation would repack 4-bit weights for good, for an inference kernel.
            if getattr(module, "support_avx512bf16_for_cpu", False):
                module.support_avx512bf16_for_cpu = False
        if self._adapter:
            lora_flags = ["lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"]
            flags.no_effect(lora_flags, f"the adapter in {self._adapter} goes on training as it is")
            return PeftModel.from_pretrained(base, self._adapter, is_trainable=True)
        lora = lora_config(
            base,
            flags.lora_target_modules,
            r=flags.lora_r,
            lora_alpha=flags.lora_alpha,
            lora_dropout=flags.lora_dropout,
            revision=flags.model_revision,
        )
        with models.loading("adapters for", self._base):
            return get_peft_model(base, lora)

    def _quantization(self) -> dict[str, Any]:
        device = self._config.device
        if not self._flags.load_in_4bit:
            return {}
        if (obstacle := _obstacle_to_4_bits(device)) is not None:
            warn(f"{obstacle}, so the base model is loaded in {self._dtype} and not in 4 bits")
            return {}
        compute = (
            torch.bfloat16 if self._config.bf16 else torch.float16 if self._config.fp16 else torch.float32
        )
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute)
        return {"quantization_config": nf4, "device_map": {"": "cpu" if device.type == "cpu" else device}}

    def train(self, trainer: Any) -> None:
        """The results are the adapter, and the adapter merged into a base that was never quantized."""
        output = Path(self._config.output_dir)
        # That bf16 is the default for computing is no reason to round the weights of an fp32 or fp16 model.
        dtype = self._flags.dtype or ("auto" if self._config.bf16 else "float32")

        def write() -> None:
            with replacing_model(output / ADAPTER) as draft:
                trainer.model.save_pretrained(draft, selected_adapters=["default"])
                self.tokenizer.save_pretrained(draft)
            base = models.load_model(self._base, dtype=dtype, **self._flags.hub_options)
            merged = PeftModel.from_pretrained(base, output / ADAPTER, torch_device="cpu").merge_and_unload()
            with models.saving_on_any_rank(merged), replacing_model(output / MERGED) as draft:
                merged.save_pretrained(draft)
                self.tokenizer.save_pretrained(draft)

        self._run.train(trainer, lambda: self._run.on_each_disk(write))
        if self._config.push_to_hub:
            trainer.push_to_hub()


def _obstacle_to_4_bits(device: torch.device) -> str | None:
    if importlib.util.find_spec("bitsandbytes") is None:
        return "bitsandbytes is not installed"
    import bitsandbytes

    supported = device.type in bitsandbytes.supported_torch_devices
    return None if supported else f"bitsandbytes does not support {device.type}"
