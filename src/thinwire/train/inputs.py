"""A run's options, model and data, and the identity that tells one run from another."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from thinwire.data import Corpus, write_tokens
from thinwire.errors import InputError
from thinwire.train.models import Family
from thinwire.train.options import TrainOptions
from thinwire.train.run_folder import IDENTITY_OPTIONS, RunFolder


def prepare_tokens(options: TrainOptions, family: Family, scratch: Path) -> None:
    if "context" not in options.left_open and options.context > (family.positions or options.context):
        raise InputError(
            f"--context {options.context} is above the {family.positions} positions of {options.model}"
        )
    out = RunFolder(options.out).path
    write_tokens(
        scratch / "tokens",
        options.data,
        options.context,
        out,
        columns=options.columns,
        tokenizer=family.tokenizer,
    )


class Inputs:
    """Its state is the values of the options that are left open, which a joiner takes from the run."""

    def __init__(self, options: TrainOptions, family: Family, scratch: Path) -> None:
        if "context" in options.left_open:
            options = replace(options, context=min(options.context, family.positions or options.context))
        self.options, self.family, self._tokens = options, family, scratch / "tokens"
        self.corpus = self._open_corpus()

    @property
    def identity(self) -> dict[str, Any]:
        values = {name: getattr(self.options, name) for name in IDENTITY_OPTIONS}
        return {**values, "data": self.corpus.fingerprint}

    @property
    def required(self) -> dict[str, Any]:
        """The part of the identity that the command has fixed."""
        return {name: value for name, value in self.identity.items() if name not in self.options.left_open}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in self.options.left_open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        context, self.options = self.options.context, replace(self.options, **state)
        if self.options.context != context:
            self.corpus = self._open_corpus()

    def _open_corpus(self) -> Corpus:
        return Corpus(self._tokens, self.options.context, wide=self.options.model is not None)
