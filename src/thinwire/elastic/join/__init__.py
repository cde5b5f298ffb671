"""A worker that is not a member (the joiner) catches up with one that is (its donor), inside `step()`.

1. `Joiner.join` chooses a donor, and names it in its heartbeats.
2. `Donor.serve` sees that at its next step, copies its state, and starts a `Transfer` on a thread.
3. The two talk over a connection of their own, while the members go on training:

       Transfer                                Joiner
       an offer: facts, and a hash a tensor    the names of those that it lacks, or a refusal
       those tensors, and the rest             loads them
       "steps", those taken since              replays them
       "drained"                               answers once it has got this far
       a last offer, while the donor holds     checks every hash, takes the newest settings,
       its next step back                      and says in its heartbeats that it has caught up

4. The donor proposes a member list with the joiner, who then takes part in the step that was held back.

If the replay was exact, the last offer sends no weights, so the others wait only for its round trips.
A joiner that is further behind than the state is large gets a first offer again, in place of the steps.
"""
