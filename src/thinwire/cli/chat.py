"""`thinwire chat`: answers each line of standard input with a chat model."""

import argparse
import sys

from thinwire._utils.console import printable, say
from thinwire.data.tables.records import missing_extra
from thinwire.errors import InputError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="the folder of a finished run or of a model, or a Hugging Face name"
    )
    parser.add_argument("--length", type=int, default=300, help="the most tokens in an answer (default: 300)")
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        help="0 takes the likeliest token, and higher values give more varied answers (default: 0)",
    )


def chat(args: argparse.Namespace) -> None:
    try:
        from thinwire.train.chat import Chat
    except ImportError as error:
        raise missing_extra("thinwire chat") from error
    conversation = Chat(args.model, length=args.length, temperature=args.temperature)
    if is_typed := sys.stdin.isatty():
        say("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        try:
            question = input("> " if is_typed else "").strip()
            question.encode()  # some locales let a stray byte through, which no tokenizer takes
        except UnicodeError:
            raise InputError(
                f"the input is not in this terminal's encoding, {sys.stdin.encoding}: name its own in "
                "PYTHONIOENCODING"
            ) from None
        except EOFError:
            print(end="\n" if is_typed else "")
            return
        if question:
            conversation.answer(question, lambda text: print(printable(text, "\n\t"), end="", flush=True))
            print()
