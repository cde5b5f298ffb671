"""Sharding on one GPU, where FSDP2 uses side streams and NCCL takes no CPU tensor, against plain training."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import thinwire
from tests.kernels.interpreter import NEEDS_A_GPU
from tests.sharding.pretrained_folders import TOKENS, write
from tests.support.toy import Toy, assert_close, batch, sgd

pytestmark = NEEDS_A_GPU
DEVICE, BACKEND = "cuda", "nccl"
EITHER_WAY = pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])


@pytest.fixture(scope="module", autouse=True)
def group_of_one():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def weights(model):
    state = model.state_dict()
    return {name: getattr(t, "full_tensor", t.clone)().float().cpu() for name, t in state.items()}


def loss_of(model, step, micro=0):
    tokens, side = batch(step, 0, micro)
    return model(tokens.to(DEVICE), side)


def train(model, optimizer, steps=range(3), clip=None):
    is_sharded = hasattr(model, "unshard")
    for step in steps:
        with thinwire.accumulating(model) if is_sharded else torch.enable_grad():
            loss_of(model, step).backward()
        loss_of(model, step, 1).backward()
        if clip:
            clip(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def alone(optimizer_class, params):
    is_voting = optimizer_class is thinwire.Lion
    return optimizer_class(params, lr=1e-2, **({"group": thinwire.SoloGroup()} if is_voting else {}))


@EITHER_WAY
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
def test_a_model_built_on_the_cpu_trains_like_a_plain_one(stage, dtype, tolerance, offload):
    plain = Toy().to(DEVICE)
    expected = train(plain, sgd(plain.parameters()), clip=torch.nn.utils.clip_grad_norm_)
    model = thinwire.shard(
        Toy(), stage=stage, compute_dtype=dtype, checkpoint_activations=stage == 3, offload=offload
    )
    assert {param.device.type for param in model.parameters()} == {"cpu" if offload else DEVICE}
    assert model.shift.device.type == DEVICE
    assert_close(train(model, sgd(model.parameters()), clip=thinwire.clip_grad_norm_), expected, tolerance)


@EITHER_WAY
@pytest.mark.parametrize(
    "optimizer_class", [thinwire.DistributedLamb, thinwire.AdamFP16, thinwire.Lion, thinwire.FusedLion]
)
def test_an_optimizer_trains_like_on_plain_tensors_across_a_checkpoint(optimizer_class, offload, tmp_path):
    plain = Toy()
    expected = train(plain.to(DEVICE), alone(optimizer_class, plain.parameters()), range(4))

    model = thinwire.shard(Toy().to(DEVICE), offload=offload)
    optimizer = optimizer_class(model.parameters(), lr=1e-2)
    train(model, optimizer, range(2))
    thinwire.save(tmp_path, model, optimizer, extra={"step": 2})
    unbroken = train(model, optimizer, range(2, 4))
    assert_close(unbroken, expected)

    model = thinwire.shard(Toy(seed=1).to(DEVICE), offload=offload)
    optimizer = optimizer_class(model.parameters(), lr=1e-2)
    assert thinwire.load(tmp_path, model, optimizer) == {"step": 2}
    assert_close(train(model, optimizer, range(2, 4)), unbroken, 1e-6)


@EITHER_WAY
def test_a_sharded_checkpoint_opens_in_a_plain_model_on_the_cpu(offload, tmp_path):
    model = thinwire.shard(Toy(), offload=offload)
    thinwire.save(tmp_path / "checkpoint", model, None)
    thinwire.export(tmp_path / "export", model)
    plain = Toy(seed=1)
    thinwire.load(tmp_path / "checkpoint", plain, None, group=thinwire.SoloGroup())
    assert_close(weights(plain), weights(Toy()), 0)
    assert torch.equal(load_file(tmp_path / "export/model.safetensors")["rare"], Toy().rare)


def train_scaled(model, scaler):
    optimizer = thinwire.AdamFP16(model.parameters(), lr=1e-2, eps=1e-3, clip_norm=1.0)
    for step in range(4):
        scaler.scale(loss_of(model, step) * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert (optimizer.steps, scaler.get_scale()) == (3, 32)
    return weights(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@EITHER_WAY
def test_an_overflow_skips_the_step_and_lowers_the_scale(dtype, offload):
    expected = train_scaled(Toy().to(DEVICE, dtype), torch.amp.GradScaler(DEVICE, 64))
    model = thinwire.shard(Toy().to(dtype), offload=offload)
    assert_close(train_scaled(model, thinwire.ShardedGradScaler(DEVICE, 64)), expected, 3e-3)


@EITHER_WAY
def test_the_scaler_unscales_for_an_optimizer_of_torch(offload):
    plain, model = Toy().to(DEVICE), thinwire.shard(Toy(), offload=offload)
    expected, optimizer = sgd(plain.parameters()), sgd(model.parameters())
    loss_of(plain, 0).backward()
    expected.step()
    scaler = thinwire.ShardedGradScaler(DEVICE, 64)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(weights(model), weights(plain))


@EITHER_WAY
def test_zero3_layers_train_like_plain_ones(offload):
    def layers():
        torch.manual_seed(0)
        return [torch.nn.Linear(5, 5) for _ in range(3)]

    plain = torch.nn.Sequential(*layers()).to(DEVICE)
    model = thinwire.Zero3Sequential(
        thinwire.Zero3Layer(m, 0, 1, DEVICE, torch.float32, offload=offload) for m in layers()
    )
    for each, optimizer in [(plain, sgd(plain.parameters())), (model, sgd(model.get_trainable_chunk()))]:
        for _ in range(3):
            each(torch.ones(2, 5, device=DEVICE)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(list(weights(model).values()), list(weights(plain).values()))


def wide():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(24)))


@pytest.mark.parametrize("optimizer_class", [thinwire.FusedLion, thinwire.Muon, thinwire.StreamingMuon])
def test_an_offloaded_model_trains_in_less_memory_than_its_weights_take(optimizer_class):
    model, start = wide(), weights(wide())
    (model[0].to(DEVICE)(torch.ones(2, 1024, device=DEVICE))).sum().backward()  # cuBLAS takes its workspace
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    thinwire.shard(model, blocks=torch.nn.Linear, offload=True)
    optimizer = optimizer_class(model.parameters() if optimizer_class is thinwire.FusedLion else model)
    model(torch.ones(2, 1024, device=DEVICE)).square().sum().backward()
    assert torch.cuda.max_memory_allocated() - before < sum(t.nbytes for t in start.values()) / 2
    optimizer.step()
    assert not torch.equal(weights(model)["23.weight"], start["23.weight"])
    assert all(t.is_cpu for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t))


def test_the_search_offloads_a_model_that_does_not_fit():
    data = torch.utils.data.TensorDataset(torch.ones(4, 1024))
    works, result, strategy = thinwire.auto_accelerate(
        wide(),
        torch.optim.AdamW,
        data,
        lambda _, output: output.float().square().mean(),
        model_input_format="unpack_sequence",
        batch_size=2,
        memory_limit=2e8,
    )
    assert works and "offload" in strategy
    assert all(param.is_cpu for param in result.model.parameters())


class Dropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(64, 2))

    def forward(self, x):
        return self.block(input=x).sum()


def test_a_block_that_takes_keywords_is_recomputed_with_the_same_dropout():
    plain = Dropping().to(DEVICE)
    model = thinwire.shard(Dropping(), blocks=torch.nn.Sequential, checkpoint_activations=True)
    for each in (plain, model):
        torch.manual_seed(1)
        each(torch.ones(1, 64, device=DEVICE)).backward()
    assert_close(model.block[1].weight.grad.full_tensor(), plain.block[1].weight.grad)


def generate_and_train(model):
    tokens = torch.tensor(TOKENS, device=DEVICE)
    text = model.eval().generate(tokens[:1], max_new_tokens=3, do_sample=False, pad_token_id=0).tolist()
    model.train()(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return text


@pytest.mark.parametrize("kind", ["neox, fp16, indexed", "gpt2, tied, no prefix"])
@EITHER_WAY
def test_a_pretrained_model_is_loaded_trained_and_exported(kind, offload, tmp_path):
    plain = write(kind, tmp_path / "source").to(DEVICE)
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(plain.config, dtype=torch.float32)
    thinwire.shard(model, pretrained=tmp_path / "source", checkpoint_activations=True, offload=offload)
    assert generate_and_train(model) == generate_and_train(plain)
    thinwire.export(tmp_path / "export", model)
    assert_close(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "export")), weights(plain), 1e-4)
