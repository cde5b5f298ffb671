"""A worker that is not a member (the joiner) catches up with one that is (its donor), inside `step()`.

1. On the joiner, `MemberGroup.join` calls `Joiner.join`, which names a donor in the joiner's heartbeats.
2. On the donor, `MemberGroup.step` calls `Donor.serve`, which sees that and starts a transfer.
3. transfer.py, which has both sides of it, sends the `TrackedState` and then the steps taken meanwhile.
4. Once the joiner is close, `Donor._admit` holds a step back and sends the rest. `Joiner._await_admission`
   says in a heartbeat that it has caught up.
5. The donor proposes a member list with the joiner, who then takes part in the step that was held back.

`TrackedState` has the user's objects, and asks a `Joinable` for the optimizer's state. That is sync/'s
`JoinState`, which in turn asks the optimizer's `Replica` for what depends on the method.

Step 4 makes the joiner's first round a step, at the same line of the program as on the others. While
streaming, the admission is a round of its own between two background exchanges. The steps to replay may add
an eighth to the state's bytes for each replica, and half at most. Then the members wait, so a join takes at
most 1.5 times as long as sending the state. Both sides keep their copies in temporary files, and the joiner
loads its copy only once all has arrived, so a transfer that breaks off changes nothing.
"""
