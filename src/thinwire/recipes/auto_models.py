"""The models of `auto_train`, each with synthetic data that it can learn."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from thinwire.errors import InputError
from thinwire.train.flags import Options, option

VOCABULARY, TOY_LAYERS = 256, 8


@dataclass(frozen=True)
class ExampleOptions(Options):
    model_type: str = option(MISSING, "gpt2 and llama need the extra hf", choices=["toy", "gpt2", "llama"])
    datasize: int = option(200, "examples", least=1)
    batchsize: int = option(8, "examples in a step, over all ranks", least=1)
    hidden_size: int = option(32, "the model's width", least=1)
    head_num: int = option(4, "attention heads", least=1)
    layer_num: int = option(3, "blocks", least=1)
    seq_length: int = option(16, "tokens in an example", least=1)
    in_size: int = option(16, "the toy's inputs", least=1)
    out_size: int = option(8, "the toy's outputs", least=1)


class TensorColumns(Dataset[dict[str, Tensor]]):
    def __init__(self, **columns: Tensor) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: int | slice) -> dict[str, Tensor]:
        return {name: column[index] for name, column in self._columns.items()}


@dataclass(frozen=True)
class Example:
    model: nn.Module
    dataset: TensorColumns
    held_out: dict[str, Tensor]  # one batch
    loss: Callable[[Any, Any], Tensor]
    input_format: str | None


class Toy(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(TOY_LAYERS))

    def forward(self, batch: dict[str, Tensor]) -> Any:
        x = self.first(batch["input"])
        for layer in self.layers:
            x = x + layer(x).relu()
        return self.last(x)


def example_for(args: ExampleOptions) -> Example:
    apart = torch.Generator().manual_seed(1)  # so that the held-out data takes no numbers from the model's
    if args.model_type == "toy":
        inputs, weights = torch.randn(args.datasize, args.in_size), torch.randn(args.in_size, args.out_size)
        data, held_out = (
            {"input": x, "label": x @ weights / args.in_size**0.5}
            for x in (inputs, torch.randn(args.batchsize, args.in_size, generator=apart))
        )
        model = Toy(args.in_size, args.hidden_size, args.out_size)
        return Example(model, TensorColumns(**data), held_out, _squared_error, None)

    def counting_up(rows: int, generator: torch.Generator | None) -> dict[str, Tensor]:
        first = torch.randint(VOCABULARY, (rows, 1), generator=generator)
        return dict.fromkeys(("input_ids", "labels"), (first + torch.arange(args.seq_length)) % VOCABULARY)

    dataset, held_out = TensorColumns(**counting_up(args.datasize, None)), counting_up(args.batchsize, apart)
    return Example(_language_model(args), dataset, held_out, lambda _, output: output.loss, "unpack_dict")


def _squared_error(batch: dict[str, Tensor], output: Tensor) -> Tensor:
    return (output - batch["label"]).square().mean()


def _language_model(args: ExampleOptions) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise InputError(
            f"--model_type {args.model_type} needs transformers: install thinwire's extra hf"
        ) from None
    unit = args.head_num * (2 if args.model_type == "llama" else 1)  # rotary positions turn pairs
    if args.hidden_size % unit:
        raise InputError(f"with {args.head_num} heads, --hidden_size must be a multiple of {unit}")
    if args.seq_length < 2:
        raise InputError("--seq_length must be at least 2, so that there is a token to predict")
    config = transformers.AutoConfig.for_model(
        args.model_type,
        vocab_size=VOCABULARY,
        hidden_size=args.hidden_size,
        num_attention_heads=args.head_num,
        num_hidden_layers=args.layer_num,
        max_position_embeddings=args.seq_length,
        **({"intermediate_size": 4 * args.hidden_size} if args.model_type == "llama" else {}),
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    # Plain attention, which module_replace then has to replace.
    model: Any = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.loss_type = "ForCausalLM"  # transformers cannot tell it from GPT-2's class name, and would warn
    return model.train()  # type: ignore[no-any-return]
