"""The tokens that each method needs for a given loss, over AdamW's under DDP.

All follow from the tables of the race in docs/reference/benchmarks.md: a GPT of 1M parameters,
from scratch, on four workers.
"""

import math

ADAMW, VOTE, STREAMING = "adamw", "muon", "streaming"
WORKERS, STEPS, TARGET_LOSS = 4, 1200, 1.446  # the target is AdamW's loss after those steps
STREAMING_STEPS = {0.04: 1409, 0.2: 873, 2.0: 763}  # to the target, by the budget
LOWEST_BUDGET, MIDDLE_BUDGET, HIGHEST_BUDGET = STREAMING_STEPS
FEWEST_TURNS = 24  # of each weight on the link, in any run of the race
FINAL_LOSSES = {"Muon": 1.314, "Muon vote": 1.340, "StreamingMuon": 1.351}  # the last two at 2 bits
# What a doubling of the steps takes off the loss. At 2 bits, both ends are known of streaming.
_SLOPE = (TARGET_LOSS - FINAL_LOSSES["StreamingMuon"]) / math.log2(STEPS / STREAMING_STEPS[HIGHEST_BUDGET])


def token_cost(method: str, budget: float) -> float | None:
    """None for a method that was not in the race. A replica that is alone has an infinite budget."""
    if method == ADAMW:
        return 1.0
    if method == VOTE:
        return _from_final_loss("Muon vote")
    if method != STREAMING:
        return None
    if budget == math.inf:
        return _from_final_loss("Muon")
    # A power law between two measured budgets, which goes on below the lowest.
    low, high = (LOWEST_BUDGET, MIDDLE_BUDGET) if budget < MIDDLE_BUDGET else (MIDDLE_BUDGET, HIGHEST_BUDGET)
    way = math.log(min(budget, high) / low) / math.log(high / low)
    return STREAMING_STEPS[low] / STEPS * math.pow(STREAMING_STEPS[high] / STREAMING_STEPS[low], way)


def _from_final_loss(entrant: str) -> float:
    return math.pow(2, (FINAL_LOSSES[entrant] - TARGET_LOSS) / _SLOPE)
