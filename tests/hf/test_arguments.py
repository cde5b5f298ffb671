"""What becomes of the arguments, devices and process group."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState

import thinwire
from tests.hf.trainers import KINDS, build, outcome
from tests.support import tiny
from tests.support.fleet import free_address
from thinwire.errors import InputError, ThinwireWarning
from thinwire.hf.arguments import run_as_one_process
from thinwire.hf.private_api import set_device


def on_forgetting_use_cpu(rank, folder):
    with pytest.warns(ThinwireWarning, match="use_cpu=True is set"):
        trainer = build("sft", folder, use_cpu=False, model=tiny.model(seed=rank))
    trainer.train()
    assert (trainer.args.process_index, trainer.args.world_size) == (rank, 2)
    return outcome(trainer)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the fault needs a machine without one")
def test_workers_on_cpu_find_each_other_without_use_cpu(pair, tmp_path):
    first, second = pair(on_forgetting_use_cpu, tmp_path)
    assert first[0] == second[0] and first[1] != second[1]


def on_sharing_a_gpu(folder):
    """Gloo poses as NCCL, and both workers name one card."""
    args = KINDS["plain"][2](str(folder), use_cpu=True)
    first, args.distributed_state.backend = dist.group.WORLD, "nccl"
    with (
        mock.patch.object(dist, "get_backend", side_effect=["nccl", "gloo"]),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=mock.Mock(uuid="card")),
    ):
        trainer = KINDS["plain"][1](tiny.model(), args)
    assert args.ddp_backend is None and trainer.accelerator.state.backend == "gloo"
    return dist.group.WORLD is not first, trainer.accelerator.gather(torch.tensor([dist.get_rank()])).tolist()


@pytest.mark.slow
def test_workers_that_share_a_gpu_start_their_group_again(crowd, tmp_path):
    crowd.found(2, on_sharing_a_gpu, tmp_path)
    assert crowd.results() == ((True, [0, 1]),) * 2


def test_what_cannot_work_is_refused(tmp_path):
    model = tiny.model()
    with thinwire.ElasticGroup(free_address(), rank=0, world_size=1) as group:
        extra = {"group": group, "optimizers": (thinwire.Lion(model.parameters()), None)}
        with pytest.raises(InputError, match="different groups"):
            build("plain", tmp_path, model=model, extra=extra)
        with pytest.raises(InputError, match="group_by_length cannot go with an ElasticGroup"):
            build("plain", tmp_path, extra={"group": group}, train_sampling_strategy="group_by_length")
    with pytest.raises(InputError, match="ElasticGroup, not a SoloGroup"):
        build("plain", tmp_path, extra={"group": thinwire.SoloGroup()})


def on_a_process_group_and_an_elastic_one(folder):
    with thinwire.ElasticGroup.from_env() as group:
        accelerator = build("plain", folder, extra={"group": group}).accelerator
        sizes = dist.get_world_size(), int(os.environ["WORLD_SIZE"]), accelerator.num_processes
        return *sizes, PartialState().num_processes, len(accelerator.gather(torch.zeros(1)))


@pytest.mark.slow
def test_in_an_elastic_group_accelerate_sees_one_process_and_the_environment_stays(crowd, tmp_path):
    crowd.found(2, on_a_process_group_and_an_elastic_one, tmp_path)
    assert crowd.results() == ((2, 2, 1, 1, 1),) * 2


def test_in_an_elastic_group_accelerate_keeps_the_workers_device(tmp_path):
    args, device = KINDS["plain"][2](str(tmp_path), use_cpu=True), torch.device("meta")  # in place of a GPU
    set_device(args, device)
    with thinwire.ElasticGroup(free_address(), rank=0, world_size=1) as group:
        run_as_one_process(args, group)
    assert args.device == PartialState().device == device
