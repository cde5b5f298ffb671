"""A conversation with a Hugging Face chat model, such as the result of a recipe."""

import math
from collections.abc import Callable

import torch
from transformers import TextStreamer
from transformers.utils import logging

from thinwire.data.files import expand_user
from thinwire.errors import InputError, warn
from thinwire.train import pretrained
from thinwire.train.run_record import MERGED_MODEL, NEOX_MODEL, RECORD


class Chat:
    """Holds the model and the messages so far.

    Args:
        name: the folder of a run or of a model, or a name on the hub.
        length: the most tokens in an answer.
        temperature: 0 always takes the likeliest token.
    """

    def __init__(self, name: str, *, length: int, temperature: float) -> None:
        if length < 1 or not 0 <= temperature < math.inf:
            raise InputError("--length must be at least 1, and --temperature finite and at least 0")
        logging.disable_progress_bar()
        place = _model_of(name)
        self._tokenizer = pretrained.load_tokenizer(place)
        if not self._tokenizer.chat_template:
            raise InputError(f"{name} is not a chat model: its tokenizer has no chat template")
        # Most CPUs only emulate 16-bit arithmetic.
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        self._model = pretrained.load_model(place, dtype=dtype).to(device)
        self._positions = pretrained.max_positions(self._model.config) or math.inf
        self._length = length
        self._sampling = {"do_sample": temperature > 0} | (
            {"temperature": temperature} if temperature else {}
        )
        self._messages: list[dict[str, str]] = []

    def answer(self, question: str, show: Callable[[str], None]) -> None:
        """Gives `show` the answer in pieces, as they are generated."""
        self._messages.append({"role": "user", "content": question})
        prompt = self._prompt()
        start = prompt.shape[1]
        streamer = TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda text, stream_end=False: show(text)
        # A tokenizer may end a turn with a token that the model's own settings do not name.
        known = self._model.generation_config.eos_token_id
        ends = {self._tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])} - {None}
        [tokens] = self._model.generate(
            prompt.to(self._model.device),
            attention_mask=torch.ones_like(prompt, device=self._model.device),
            max_new_tokens=min(self._length, self._positions - start),
            eos_token_id=sorted(ends),
            pad_token_id=self._tokenizer.eos_token_id,
            streamer=streamer,
            **self._sampling,
        )
        text = self._tokenizer.decode(tokens[start:], skip_special_tokens=True)
        self._messages.append({"role": "assistant", "content": text})

    def _prompt(self) -> torch.Tensor:
        """The conversation's tokens. The oldest turns go if they leave no room for an answer."""
        while True:
            tokens: torch.Tensor = self._tokenizer.apply_chat_template(
                self._messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )["input_ids"]
            room = self._positions - tokens.shape[1]
            if room < self._length and len(self._messages) > 1:
                warn("the conversation is too long for the model, so its oldest turns are left out")
                del self._messages[:2]
            elif room < 1:
                raise InputError(f"that message does not fit the model's {self._positions} positions")
            else:
                return tokens


def _model_of(name: str) -> str:
    folder = expand_user(name)
    if (folder / MERGED_MODEL).is_dir():
        return str(folder / MERGED_MODEL)
    if (folder / RECORD).exists() and not (folder / "config.json").exists():
        if (folder / NEOX_MODEL).is_dir():
            return str(folder / NEOX_MODEL)
        raise InputError(
            f"the run in {name} has written no Hugging Face model. If it has not finished, repeat its command"
        )
    return name
