"""`module_replace`: fused attention and norms in place of plain ones."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Builder = Callable[[Any], nn.Module | None]
_PAIRS: dict[type[nn.Module] | str, Builder] = {}


def register_replace_pair(source: type[nn.Module] | str, build: Builder) -> None:
    """Adds a replacement to the method "module_replace". It takes precedence over the built-in ones.

    Args:
        source: a module's class, or its name. Subclasses do not match.
        build: takes such a module and returns its replacement, or None to leave it. It should reuse the
            module's parameters under the same names, so that checkpoints fit either.

    Examples:
        >>> class Swish(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x * x.sigmoid()
        >>> register_replace_pair(Swish, lambda module: torch.nn.SiLU())
    """
    if not (isinstance(source, str) or (isinstance(source, type) and issubclass(source, nn.Module))):
        raise TypeError(f"source must be a module's class or its name, not {source!r}")
    if not callable(build):
        raise TypeError(f"build must be a function from a module to its replacement, not {build!r}")
    _PAIRS[source] = build


def replace_modules(model: nn.Module) -> Counter[str]:
    """Returns how many of each kind it replaced."""
    done: Counter[str] = Counter()
    replacements: dict[nn.Module, nn.Module | None] = {}

    def visit(parent: Any) -> None:
        if _has_plain_attention(parent):
            parent.set_attn_implementation("sdpa")
            done["eager attention by sdpa"] += 1
        for name, child in list(parent._modules.items()):
            if child is None:
                continue
            if child not in replacements:
                build = _PAIRS.get(type(child)) or _PAIRS.get(type(child).__name__) or _fused_norm
                replacements[child] = build(child)
            if (new := replacements[child]) is None:
                visit(child)
            else:
                setattr(parent, name, new.train(child.training))
                done[f"{type(child).__name__} by {type(new).__name__}"] += 1

    visit(model)
    return done


def _has_plain_attention(module: Any) -> bool:
    if not (hasattr(module, "set_attn_implementation") and module._supports_sdpa):
        return False
    config = module.config
    # transformers' sdpa silently leaves these out.
    needs_eager = getattr(config, "attn_logit_softcapping", None) or getattr(
        config, "output_attentions", None
    )
    return config._attn_implementation == "eager" and not needs_eager


def _fused_norm(module: nn.Module) -> nn.Module | None:
    """Models name their norms alike but differ in the formula, so a stand-in must first give equal values."""
    own = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_norm = type(module).__name__.endswith(("RMSNorm", "LayerNorm")) and isinstance(eps, float)
    is_bare = own.keys() - {"bias"} == {"weight"} and own.keys() == module.state_dict().keys()
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    if not (is_norm and is_bare) or has_hooks or isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return None
    if len(inspect.signature(module.forward).parameters) > 1:  # such as a residual or a gate
        return None
    assert eps is not None
    shape = list(own["weight"].shape)
    for fused in (nn.RMSNorm(shape, eps), nn.LayerNorm(shape, eps, bias="bias" in own)):
        if fused.state_dict().keys() == own.keys() and _computes_the_same(module, fused, shape):
            fused._parameters.update(own)
            return fused
    return None


@torch.no_grad()
def _computes_the_same(module: nn.Module, fused: nn.Module, shape: list[int]) -> bool:
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator, device="cpu") for name in fused.state_dict()}
    x = torch.randn(2, 3, *shape, generator=generator, device="cpu") + 1
    x[0] *= 1e-3  # where eps counts
    try:
        expected, actual = (torch.func.functional_call(norm, weights, x) for norm in (module, fused))
        return torch.allclose(expected, actual, rtol=1e-5, atol=1e-5)
    except (RuntimeError, TypeError, ValueError):  # it takes other arguments, or another shape
        return False
