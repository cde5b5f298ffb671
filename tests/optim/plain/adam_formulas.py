"""LAMB and Adam in float64, one whole tensor at a time."""

import torch


class Formula:
    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0):
        self.weights = [param.detach().double().clone() for param in params]
        self.state = [{"step": 0, "exp_avg": 0.0, "exp_avg_sq": 0.0} for _ in self.weights]
        self.lr, self.betas, self.eps, self.decay = lr, betas, eps, weight_decay

    def _moving(self, grads):
        b1, b2 = self.betas
        for p, state, g in zip(self.weights, self.state, grads, strict=True):
            if g is not None:
                t = state["step"] = state["step"] + 1
                m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * g.double()
                v = state["exp_avg_sq"] = b2 * state["exp_avg_sq"] + (1 - b2) * g.double() ** 2
                yield p, m / (v.sqrt() + self.eps), (1 - b2**t) ** 0.5 / (1 - b1**t)

    def lamb(self, grads, bias_correction=True, adam=False):
        for p, direction, k in self._moving(grads):
            u = direction + self.decay * p
            ratio = p.norm() / u.norm() if p.norm() > 0 and u.norm() > 0 and not adam else 1
            p -= self.lr * (k if bias_correction else 1) * ratio * u

    def adam(self, grads):
        for p, direction, k in self._moving(grads):
            p.copy_(p * (1 - self.lr * self.decay) - self.lr * k * direction)

    def error(self, optimizer, part=lambda index, tensor: tensor, whole=lambda tensor: tensor):
        """The largest difference in weights and state, of `whole(theirs)` from `part(index, ours)`."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        differences = [torch.zeros(1)]
        for index, (param, weight, state) in enumerate(zip(params, self.weights, self.state, strict=True)):
            theirs = optimizer.state.get(param, {})
            assert theirs.get("step", 0) == state["step"]
            pairs = [(theirs.get("fp32_copy", param.detach()), weight)]
            pairs += [(theirs[name], state[name]) for name in ("exp_avg", "exp_avg_sq") if state["step"]]
            differences += [(whole(found) - part(index, wanted)).flatten() for found, wanted in pairs]
        return torch.cat(differences).abs().max().item()
