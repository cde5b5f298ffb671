"""Predicts a strategy's memory, traffic and step time.

A transfer takes its hops times the latency, plus its bytes over the rate. The ranks of a host share its link.
For N ranks and a message of B bytes:

    collective                              bytes that a rank sends    hops
    all-gather, NCCL's reduce-scatter       B (N-1)/N                  N-1
    all-reduce, Gloo's reduce-scatter       2B (N-1)/N                 2(N-1), or 2 log2(hosts) under NCCL
    a vote, with a bit for each parameter   2B (N-1)/N                 2, or 1 for a pair
    a round of local SGD                    the same, or B (N-1)       one more than a vote

It leaves out what streaming keeps on the host. A user's direction is taken to hold as much state as Lion. The
terms for NCCL have not been checked against GPUs.
"""

import math
from dataclasses import dataclass

import torch

from thinwire.auto.cost.cluster import Cluster, LinkSpeed
from thinwire.auto.cost.workload import TensorSplit, Workload
from thinwire.auto.settings import INEXACT, Config, bits_in, stage_of
from thinwire.auto.strategy import RankGrid, Strategy
from thinwire.optim.local_sgd.options import codec_for
from thinwire.optim.methods import DEFAULT_VOTE, voting_methods

DDP_FIRST_BUCKET, DDP_BUCKET = 2**20, 25 * 2**20
MESSAGE_BYTES = 600  # of headers, requests and acknowledgements, for each peer in an all-to-all
# What a method costs besides its transfers: copies of the weights, and calls as in `Cluster.call_seconds`.
DDP_COPIES, VOTE_COPIES, SHARDING_COPIES, ROUND_COPIES = 1.0, 3.0, 6.0, 20.0
CALLS_FOR_A_UNIT, CALLS_FOR_A_DTENSOR, CALLS_FOR_A_SPLIT_LAYER = 900, 250, 700
AUTO_LINK_SHARE = 0.8  # under bits="auto", the link idles between two flights
# Assumed for offload, in bytes a second: PCIe 3.0 x16, and an optimizer's pass over host memory.
BUS_RATE, HOST_STEP_RATE = 12e9, 10e9


@dataclass(frozen=True)
class Prediction:
    """For one worker and one step.

    Attributes:
        host_bytes: what all the workers of a host send over its link.
        offloaded: the bytes in host memory, which `memory` leaves out.
    """

    seconds: float
    sent_bytes: float
    host_bytes: float
    memory: float
    offloaded: float = 0.0


class _Collectives:
    """One dimension's collectives. Each returns its seconds, and counts its bytes."""

    def __init__(self, cluster: Cluster, layout: RankGrid, dimension: str) -> None:
        self.sent = self.sent_by_host = 0.0
        self.size, stride = getattr(layout, dimension), layout.stride(dimension)
        self._cluster = cluster
        self._hosts = min(self.size, math.ceil(stride * self.size / cluster.per_host))
        self._groups = min(stride, cluster.per_host)  # like this one, on each host

    def all_gather(self, whole: float) -> float:
        return self._send(whole, self._groups) + self._ring_latency()

    def all_reduce(self, whole: float, times: int = 1) -> float:
        latency = 2 * self._ring_latency()
        if self._cluster.uses_nccl and self._hosts > 1:  # it can use a tree instead
            latency = min(latency, 2 * math.ceil(math.log2(self._hosts)) * self._cluster.link.latency)
        return self._send(2 * whole * times, self._groups) + latency * times

    def reduce_scatter(self, whole: float) -> float:
        return self.all_gather(whole) if self._cluster.uses_nccl else self.all_reduce(whole)

    def all_to_all(self, whole: float) -> float:
        if self.size == 1:
            return 0.0
        remote_share = (self.size - self.size / self._hosts) / (self.size - 1)
        whole += MESSAGE_BYTES * self.size
        return self._send(whole, self._cluster.per_host * remote_share) + self._link().latency

    def mean(self, message: float, *, is_relayed: bool = True) -> float:
        """As in a vote: each combines a share and sends it back, or all swap whole messages in one hop."""
        if is_relayed and self.size > 2:
            return self.all_to_all(message) + self.all_to_all(message)
        return self.all_to_all(message * self.size)

    def spread(self, share: float) -> None:
        """What has been counted falls to one step so many times."""
        self.sent, self.sent_by_host = self.sent * share, self.sent_by_host * share

    def _link(self) -> LinkSpeed:
        return self._cluster.link if self._hosts > 1 else self._cluster.local_link

    def _ring_latency(self) -> float:
        remote = min(self._hosts, self.size - 1) if self._hosts > 1 else 0
        local = self.size - 1 - remote
        return float(remote * self._cluster.link.latency + local * self._cluster.local_link.latency)

    def _send(self, whole: float, sharers: float) -> float:
        """`sharers` is how many times a worker's bytes leave its host."""
        self.sent += (sent := whole * (self.size - 1) / self.size)
        if self._hosts > 1:
            self.sent_by_host += (sent := sent * sharers)
        return float(sent / self._link().rate)


def predict(strategy: Strategy, workload: Workload, cluster: Cluster) -> Prediction:
    """`workload` was measured with the strategy's precision and module replacements."""
    step = _StepCost(strategy, workload, cluster)
    offloaded = step.shard_bytes() if "offload" in strategy and cluster.host_memory else 0.0
    seconds, dimensions = step.seconds(offloads=bool(offloaded)), (step.data, step.zero, step.tensor)
    sent, sent_by_host = sum(d.sent for d in dimensions), sum(d.sent_by_host for d in dimensions)
    return Prediction(seconds, sent, sent_by_host, step.memory() - offloaded, offloaded)


class _StepCost:
    def __init__(self, strategy: Strategy, workload: Workload, cluster: Cluster) -> None:
        self.strategy, self.workload, self.cluster = strategy, workload, cluster
        self.layout = layout = strategy.layout
        self.data, self.zero, self.tensor = (
            _Collectives(cluster, layout, d) for d in ("data", "zero", "tensor")
        )
        self.stage = stage_of(strategy) or int(layout.tensor > 1)
        vote = strategy["vote"].get("optimizer", DEFAULT_VOTE) if "vote" in strategy else None
        self.state_size = voting_methods()[vote].state_bytes if vote else workload.state_size
        if "streaming" in strategy:  # Muon's momentum, and AdamW's two moments for the rest
            self.state_size = 8 - 4 * workload.hidden_share
        inexact = strategy.one_of(INEXACT)
        self.bits = bits_in(inexact, strategy[inexact]) if inexact else None
        self.split = workload.splits.get(layout.tensor, TensorSplit())
        # What tensor parallelism leaves to a rank: of the model, and of the work on its larger batch.
        self.kept = 1 - self.split.parameters / workload.parameters * (1 - 1 / layout.tensor)
        self.work = layout.tensor - self.split.compute_share * (layout.tensor - 1)
        self.weights = workload.parameters * self.kept * workload.weight_size
        self.gradients = self.weights * workload.trained_share
        self.own = workload.parameters * self.kept * workload.trained_share / layout.zero  # those it trains
        self.blocks = [size * self.kept for size in workload.blocks]
        self.root = max(0.0, workload.parameters * self.kept - sum(self.blocks))
        self.gathered_size = 2.0 if "amp_native" in strategy else workload.weight_size

    def seconds(self, *, offloads: bool) -> float:
        workload, recomputes = self.workload, "checkpoint" in self.strategy
        forward = workload.forward * self.work
        backward = workload.backward * self.work + forward * recomputes
        seconds = self._sharded(forward + backward) if self.stage else workload.passes * (forward + backward)
        seconds += workload.direction / self.layout.zero + (self._offload_seconds() if offloads else 0.0)
        for message in self.split.messages:
            seconds += self.tensor.all_reduce(message * self.layout.tensor)
            seconds += self._calls(CALLS_FOR_A_SPLIT_LAYER)
        if "vote" in self.strategy:  # a bit for each parameter
            return seconds + self.data.mean(self.own / 8) + self._copies(VOTE_COPIES * 4 * self.own)
        seconds += workload.optimizer * self.kept / self.layout.zero
        if self.stage:
            seconds += self._calls(CALLS_FOR_A_DTENSOR * workload.tensors)
        if self.bits is not None:
            return seconds + self._stream(self.bits, seconds)
        if "local_sgd" in self.strategy:
            return seconds + self._round(self.strategy["local_sgd"], seconds)
        return seconds if self.stage or self.layout.data == 1 else seconds + self._after_backward(backward)

    def _copies(self, size: float) -> float:
        return size / self.cluster.copy_rate

    def _calls(self, count: float) -> float:
        return count * self.cluster.call_seconds

    def _after_backward(self, backward: float) -> float:
        """DDP sends each bucket as soon as the backward pass has filled it and the link is free."""
        if not self.gradients:
            return 0.0
        first = min(DDP_FIRST_BUCKET, self.gradients)
        end = backward * first / self.gradients + self.data.all_reduce(first)
        if count := math.ceil((self.gradients - first) / DDP_BUCKET):
            bucket = (self.gradients - first) / count
            rest = self.data.all_reduce(bucket, count)
            end = max(max(end, backward * (first + bucket) / self.gradients) + rest, backward + rest / count)
        return end - backward + self._copies(DDP_COPIES * self.gradients)

    def _sharded(self, compute: float) -> float:
        averages = not self.strategy.one_of(INEXACT)
        reduced_size = 4.0 if "amp_native" in self.strategy else self.workload.weight_size
        units = list(filter(None, [self.root, *self.blocks]))
        gathers = units + self.blocks * (self.stage == 3)
        transfers = sum(self.zero.all_gather(size * self.gathered_size) for size in gathers)
        reduced = [size * self.workload.trained_share * reduced_size for size in units]
        transfers += sum(map(self.zero.reduce_scatter, reduced))
        overhead = self._copies(SHARDING_COPIES * self.weights) + self._calls(CALLS_FOR_A_UNIT * len(gathers))
        self.zero.spread(self.workload.passes)

        def one_pass(transfers: float) -> float:
            if self.cluster.uses_nccl and self.stage > 1:  # all but one unit's transfers can hide
                return overhead + max(compute, transfers) + min(compute, transfers) / len(units)
            return overhead + compute + transfers

        # Replicas average in the last pass. A small sum then finds the unused parameters.
        averaging = sum(self.data.all_reduce(size / self.layout.zero) for size in reduced if averages)
        rest = sum(
            wire.all_reduce(8 * self.workload.tensors) for wire in [self.zero, *[self.data] * averages]
        )
        return (self.workload.passes - 1) * one_pass(transfers) + one_pass(transfers + averaging) + rest

    def _round(self, config: Config, step: float) -> float:
        """A step's part of a round of local SGD."""
        codec, fragments = codec_for(config.get("compress")), config.get("fragments", 1)
        size = codec.encode(torch.ones(1, codec.chunk, device="cpu")).nbytes / codec.chunk
        wait = self.data.all_to_all(0) + self.data.mean(size * self.own / fragments, is_relayed=codec.relay)
        wait = fragments * max(0.0, wait - config.get("delay", 0) * step)
        self.data.spread(fragments / config["sync_interval"])
        return float(wait + self._copies(ROUND_COPIES * 4 * self.own)) / int(config["sync_interval"])

    def _stream(self, bits: float | str, step: float) -> float:
        """What a step waits for a link that is slower than `bits`. It never sends over a byte a value."""
        if not (whole := self.data.mean(self.own)):
            return 0.0
        share = (
            AUTO_LINK_SHARE * step / whole if bits == "auto" else float(bits) * self.own / 8 / self.data.sent
        )
        self.data.spread(share := min(share, 1.0))
        return max(0.0, share * whole - step)

    def _offload_seconds(self) -> float:
        """Each gather uploads a shard, and each reduction downloads one. No overlap is counted on."""
        moved = (
            self.weights + sum(self.blocks) * self.workload.weight_size * (self.stage == 3) + self.gradients
        )
        stepped = 2 * self.gradients / self.layout.zero + self._state_bytes()
        return self.workload.passes * moved / self.layout.zero / BUS_RATE + stepped / HOST_STEP_RATE

    def shard_bytes(self) -> float:
        """What a rank holds between a backward pass and the step."""
        return (self.weights + self.gradients) / self.layout.zero + self._state_bytes()

    def _state_bytes(self) -> float:
        workload = self.workload
        state = self.own * self.state_size
        if self.bits is not None:  # anchors and all else that the exchange needs are on the host
            # Masters in fp32, beside which Muon's momentum has 16 bits.
            narrower = 2 * workload.hidden_share * ("streaming" in self.strategy)
            state += (4 - narrower) * self.own * (workload.weight_size < 4)
        elif "vote" in self.strategy:
            state += 2 * self.own * (workload.weight_size < 4)  # what rounding has left of the steps
        elif "local_sgd" in self.strategy:
            config = self.strategy["local_sgd"]
            lasting = 1 + ("outer_optim_class" in config) + ("compress" in config)  # anchor, momentum, error
            state += 4 * self.own * (lasting + 3 / config.get("fragments", 1))
        return state

    def memory(self) -> float:
        workload = self.workload
        activations = workload.activations
        if "checkpoint" in self.strategy and self.blocks:
            activations -= workload.block_activations * (1 - 1 / len(self.blocks))
        activations *= self.work
        if not self.stage:
            return self.shard_bytes() + activations
        block = max(self.blocks, default=0.0)
        gathered = self.root + (2 * block if self.stage == 3 else sum(self.blocks))
        unreduced = self.root + (sum(self.blocks) if self.stage == 1 else block)
        in_flight = max(self.root, block) * workload.weight_size
        whole = (gathered + unreduced * workload.trained_share) * self.gathered_size
        return self.shard_bytes() + whole + in_flight + activations
