"""Elastic workers as threads on loopback, with faults that a test can script."""

import contextlib
import threading
import time
from concurrent.futures import Future

import torch

from tests.support.ranks import make_params, noise, same_bits, set_gradients
from thinwire import ElasticGroup, Lion, ThinwireError
from thinwire.comm.transport.addresses import reserve_address
from thinwire.elastic import Witness

SHAPES = ((33, 7), (5,), (130,))
LR, BETAS, DECAY = 0.01, (0.9, 0.95), 0.1
PATIENCE = 30.0
_reserved = []


class Crash(BaseException):
    """Ends the thread of a worker that has been killed."""


def free_address():
    """It stays reserved until many more have been asked for, so that no other test's socket is given it."""
    if len(_reserved) > 32:
        _reserved.pop(0).close()
    _reserved.append(stack := contextlib.ExitStack())
    return stack.enter_context(reserve_address("127.0.0.1", 0))


_nowhere = reserve_address("127.0.0.1", 0)
NOWHERE = _nowhere.__enter__()  # nothing ever listens there, so a worker that announces it cannot be dialled


def free_port():
    return int(free_address().split(":")[1])


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "what the test waits for never happened"
        time.sleep(0.005)


def in_thread(work):
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def kill(process):
    """Closes every socket without a word, as the kernel does for a dead process."""
    process._membership.stop(ThinwireError("killed by the test"))


def wait_until_sent(group):
    """A step returns while its messages to the others are still on their way."""
    node = group._membership

    def has_all_arrived():
        streams = (s for channel in node.streams._channels.values() for s in channel.streams.values())
        return node.is_stopped or not any(stream.unsent or stream.unconfirmed for stream in streams)

    node.runtime.wait_for(has_all_arrived, 3.0)


def wait_until_awake(process):
    """Building an optimizer may hold the GIL for seconds, after which a hang-up passes for a timeout."""
    wire, has_ticked = process._membership.router.wire, threading.Event()
    if not process._membership.is_stopped:
        wire.call(lambda: (wire._listener.tick(), has_ticked.set()))
        wait_until(
            lambda: has_ticked.is_set() and time.monotonic() - wire._listener._stalled_at > wire.timeout
        )


def freeze_wire(group, pause):
    wire = group._membership.router.wire

    def close_links():
        plans = wire._plans
        wire.dial({})
        wire._listener.close()
        wire.call(lambda: wire.call(lambda: (pause(), wire._listen(), wire.dial(plans))))

    wire.call(close_links)


class Worker:
    """Its gradients follow from its `seed` and the step, so that `expected_weights` can repeat them."""

    def __init__(self, group, seed, shapes=SHAPES, dtype=torch.float32, **options):
        self.group, self.seed = group, seed
        self.params = make_params(*shapes, seed=seed, dtype=dtype)
        options = {"lr": LR, "betas": BETAS, "weight_decay": DECAY, "ties": "zero", **options}
        self.optimizer = Lion(self.params, group=group, **options)
        self.voters = {}  # by step: the numbers of the members that took it
        self.before_step = self.after_step = lambda step: None
        self._thaw = threading.Event()

    @property
    def steps(self):
        return self.optimizer.steps

    def step(self):
        set_gradients(self.params, self.seed, self.steps)
        self.before_step(self.steps)
        self.optimizer.step()
        self.voters[self.steps - 1] = [member.number for member in self.group.members]
        self.after_step(self.steps - 1)

    def train(self, steps):
        while self.steps < steps:
            self.step()

    def kill(self):
        kill(self.group)

    def die(self):
        """Once what it has sent has arrived. Else the others might take its last step again, without it."""
        wait_until_sent(self.group)
        self.kill()
        raise Crash

    def freeze(self):
        """Stops the wire's thread and its heartbeats. The port still takes connections, and says nothing."""
        self._thaw.clear()
        freeze_wire(self.group, lambda: self._thaw.wait(2 * PATIENCE))

    def thaw(self):
        self._thaw.set()

    def wait_for_thaw(self):
        assert self._thaw.wait(2 * PATIENCE)

    def on_collective(self, step, number, *, before=None, after=None, in_background=False):
        """Calls hooks around the `number`-th collective of a step, counted over all its attempts.

        With None for the step, it counts from now.
        """
        rounds, calls = self.group.member._runners[in_background], [0]
        attempt = rounds._attempt

        def watch(session, group, action):
            plain = type(group).all_to_all

            def all_to_all(*args, **kwargs):
                is_chosen = step in (None, self.steps) and calls[0] == number
                calls[0] += step in (None, self.steps)
                if is_chosen and before:
                    before()
                finish = plain(group, *args, **kwargs)
                return (lambda: (finish(), after())[0]) if is_chosen and after else finish

            group.all_to_all = all_to_all
            try:
                attempt(session, group, action)
            finally:
                del group.all_to_all

        rounds._attempt = watch

    def wait_for_next_epoch(self):
        """As a hook after a collective, it is as if the data had not come before the members changed."""
        epoch = self.group._membership.status.attempt[0]
        wait_until(lambda: self.group._membership.status.epoch > epoch)


class Bare(Worker):
    """A member that has no optimizer yet."""

    def __init__(self, group, seed):
        self.group, self.seed, self._thaw = group, seed, threading.Event()


class Fleet:
    def __init__(self):
        self.address, self.workers, self.options = free_address(), [], {}
        self._hubs = []

    def hub(self, address=None, **options):
        """A witness: without an `address` the one at which the run is to begin."""
        self._hubs.append(Witness(address, listen=None if address else self.address, **options))
        return self._hubs[-1]

    def found(self, size, *, worker=Worker, unreachable=(), **options):
        # The timeout is long, so that a loaded machine drops nobody. Tests of freezes shorten it.
        self.options = {"heartbeat_timeout": 4.0, "timeout": PATIENCE, **options}
        patient = {**self.options, "timeout": max(self.options["timeout"], PATIENCE)}

        def start(rank):
            announce = NOWHERE if rank in unreachable else None
            return ElasticGroup(self.address, rank=rank, world_size=size, announce=announce, **patient)

        starting = [in_thread(lambda rank=rank: start(rank)) for rank in range(size)]
        self.workers += [worker(group.result(PATIENCE), rank) for rank, group in enumerate(starting)]
        if patient != self.options:  # a short timeout is for the test's fault, and not for meeting
            groups = [group.result() for group in starting]
            wait_until(lambda: all(group._rounds.session.group for group in groups))
            for group in groups:
                group._membership.limits.timeout = self.options["timeout"]
        for process in (*self._hubs, *(group.result() for group in starting)):
            wait_until_awake(process)
        return self.workers[-size:]

    def add(self, through, *, worker=Worker, **options):
        group = ElasticGroup(getattr(through, "group", through).address, **{**self.options, **options})
        self.workers.append(worker(group, len(self.workers)))
        return self.workers[-1]

    def shut_down(self):
        for worker in self.workers:
            worker.thaw()
            worker.kill()
            worker.group.close()
        for hub in self._hubs:
            kill(hub)


def run_all(workers, action):
    """Returns each worker's result, or what it raised."""
    futures = [in_thread(lambda worker=worker: action(worker)) for worker in workers]
    return [future.exception(2 * PATIENCE) or future.result() for future in futures]


def train(workers, steps):
    """Only a scripted death may end a worker early. Returns those that finished."""

    def work(worker):
        with contextlib.suppress(Crash):
            worker.train(steps)
            return True

    results = run_all(workers, work)
    for result in results:
        if isinstance(result, BaseException) and "killed by the test" not in str(result):
            raise result
    return [worker for worker, result in zip(workers, results, strict=True) if result is True]


def train_until(workers, condition, *, more=3):
    """Steps until `condition(worker)`, which must come true on all at one step, and then `more` times."""

    def work(worker):
        while not (worker.voters and condition(worker)):
            worker.step()
        worker.train(worker.steps + more)

    results = run_all(workers, work)
    for result in results:
        if result is not None and not isinstance(result, Crash) and "killed by the test" not in str(result):
            raise result


def expected_weights(voters):
    """The paper's formula, for founders with seeds equal to their numbers. `voters` lists them by step."""
    weights = [param.detach().clone() for param in make_params(*SHAPES, seed=voters[0][0])]
    momenta = {number: [torch.zeros(shape) for shape in SHAPES] for number in voters[0]}
    for step in range(len(voters)):
        for index, weight in enumerate(weights):
            votes = torch.zeros_like(weight)
            for number in voters[step]:
                gradient, momentum = noise(*weight.shape, seed=(number, step, index)), momenta[number][index]
                votes += (BETAS[0] * momentum + (1 - BETAS[0]) * gradient).sign()
                momentum.mul_(BETAS[1]).add_((1 - BETAS[1]) * gradient)
            weight.mul_(1 - LR * DECAY).sub_(LR * votes.sign())
    return weights, momenta


def assert_identical(workers):
    assert len({worker.steps for worker in workers}) == 1
    assert len({worker.group.lineage["history"] for worker in workers}) == 1
    assert same_bits(*(worker.params for worker in workers))


def assert_each_step_once(survivors, steps):
    """For runs that nobody joined: identical replicas, and the weights and momenta of the formula."""
    assert_identical(survivors)
    assert all(worker.voters == survivors[0].voters and worker.steps == steps for worker in survivors)
    weights, momenta = expected_weights(survivors[0].voters)
    torch.testing.assert_close([param.detach() for param in survivors[0].params], weights)
    for worker in survivors:
        held = [worker.optimizer.state[param]["exp_avg"] for param in worker.params]
        torch.testing.assert_close(held, momenta[worker.seed])
