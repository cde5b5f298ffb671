"""Two replicas of two shards in an elastic group, each worker with a disk of its own."""

import warnings

from torch.distributed.fsdp import fully_shard

import thinwire
from tests.support.fleet import free_address
from tests.support.pool import on_ranks
from tests.support.ranks import clones, same_bits
from tests.support.sharded_votes import SETTINGS, backward, build, grid, whole


def lose_a_disk(rank, address, root):
    def train(until):
        while optimizer.steps < until:
            backward(model, rank, optimizer.steps)
            optimizer.step()

    def momentum():
        return clones(state["exp_avg"].full_tensor() for state in optimizer.state.values())

    mesh, folder = grid(2, 2), root / str(rank)
    with (
        thinwire.ElasticGroup(address, mesh=mesh, rank=rank // 2, world_size=2, timeout=40) as group,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        model = fully_shard(build(seed=0), mesh=mesh["shard"])
        optimizer = thinwire.Lion(model.parameters(), **SETTINGS, group=group)
        train(1)
        thinwire.save(folder, model, optimizer)
        train(2)
        thinwire.save(root / "file" / "run" if rank == 1 else folder, model, optimizer)
        saved, problems = (whole(model), momentum()), [str(each.message) for each in said]
        train(3)
        thinwire.load(folder, model, optimizer)
        assert optimizer.steps == 2 and same_bits(whole(model), saved[0])
        momenta = [[tensor.tolist() for tensor in each] for each in (saved[1], momentum())]
        train(4)
    return [path.name[:15] for path in folder.iterdir()], problems, momenta


def test_a_replica_keeps_its_old_snapshot_whole_if_one_of_its_disks_fails(tmp_path):
    (tmp_path / "file").touch()
    names, problems, momenta = zip(*on_ranks(4, lose_a_disk, free_address(), tmp_path), strict=True)
    assert list(names) == [["snapshot-000001"]] * 2 + [["snapshot-000002"]] * 2
    blamed = [any("on worker 1:" in text and "file/run" in text for text in each) for each in problems]
    assert blamed == [True, True, False, False]
    assert momenta[0][0] != momenta[2][0] and [loaded for _, loaded in momenta] == [momenta[2][0]] * 4
