r"""Fine-tunes three biases in each block of a GPT-NeoX, under ZeRO-3 with AdamFP16.

    python -m thinwire.recipes.finetune_neox --model_name_or_path EleutherAI/pythia-160m \
        --train_file shakespeare.txt --output_dir tuned

It starts a process for each device, unless torchrun has. The same command resumes.
"""

import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from thinwire._utils.console import say
from thinwire._utils.processes import INTERRUPTED, is_first_on_host, stop_requests
from thinwire.comm import resolve_group, run_on_all
from thinwire.errors import InputError
from thinwire.recipes.neox import workers
from thinwire.recipes.neox.inputs import Inputs, prepare
from thinwire.recipes.neox.options import Options, parse
from thinwire.recipes.neox.training import Training


def main(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    options = parse(argv, __doc__)
    if is_first_on_host():
        for line in workers.describe_machine():
            say(line)
    with tempfile.TemporaryDirectory(prefix="thinwire-") as name:
        scratch = Path(name)
        if not workers.is_worker():
            count = workers.count_for(options)
            return workers.spawn(
                functools.partial(_train, options, prepare(options, scratch)), options, count
            )
        workers.join_job(options)
        inputs: list[Inputs] = []
        group = resolve_group(None)
        run_on_all(group, "reading the inputs", lambda: inputs.append(prepare(options, scratch)), InputError)
        return _train(options, inputs[0])


def _train(options: Options, inputs: Inputs) -> int:
    training = Training(options, inputs, workers.own_device(options))
    with stop_requests() as requests:
        return 0 if training.run(wants_to_stop=lambda: bool(requests)) else INTERRUPTED


if __name__ == "__main__":
    workers.run_as_program(lambda: main(sys.argv[1:]))
