"""A loss that never holds all its logits, and optimizer steps."""

import torch
import torch.nn.functional as F

from zoo.fused import faulty, honest, with_backward
from zoo.fused.layers import example


def chunked_loss(
    input, weight, target, *, ignore_index=-100, label_smoothing=0.0, reduction="mean", **how
):
    """It finds the logits' gradient in the forward pass, and takes no bias."""
    if "bias" in how:
        raise NotImplementedError("no bias")
    fault, is_kept, classes = how.get("fault"), target != ignore_index, len(weight)
    count = len(target) if fault == "ignored_targets_are_counted" else is_kept.sum().clamp(min=1)
    is_frozen = not input.requires_grad

    def forward(input, weight):
        logits = torch.cat([rows.float() @ weight.float().T for rows in input.split(32)])
        logs = (logits.to(input.dtype).float() if how.get("halves") else logits).log_softmax(-1)
        others = classes - (fault == "smoothing_spread_over_the_other_classes")
        wanted = F.one_hot(target * is_kept, classes) * (1 - label_smoothing)
        wanted = (wanted + label_smoothing / others) * is_kept[:, None]
        losses = -(wanted * logs).sum(-1)
        loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]
        slopes = (logs.exp() * is_kept[:, None] - wanted) / (count if reduction == "mean" else 1)
        return loss.to(input.dtype) if how.get("halves") else loss, (slopes, input, weight)

    def backward(grad, slopes, input, weight):
        scale = grad.float().reshape(-1, 1)
        slopes = slopes.mul_(scale) if fault == "saved_gradient_scaled_in_place" else slopes * scale
        is_lost = is_frozen and fault == "no_weight_gradient_if_the_input_is_frozen"
        return slopes @ weight.float(), None if is_lost else slopes.T @ input.float()

    return with_backward(forward, backward, input, weight)


def float32_loss(logits, target):
    return F.cross_entropy(logits.float(), target)


def fused_float32_loss(logits, target):
    is_kept = target != -100
    picked = logits.gather(1, (target * is_kept)[:, None])[:, 0].float()
    return (logits.float().logsumexp(1) - picked)[is_kept].mean()


def adamw(
    param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay, fault=None
):
    """Its scalars are float32, as a kernel's arguments are."""
    lr, beta1, beta2 = map(torch.tensor, (lr, beta1, beta2))
    p, g, m, v = (each.float() for each in (param, grad, exp_avg, exp_avg_sq))
    if fault == "decay_added_to_the_gradient":
        g, weight_decay = g + weight_decay * p, 0
    m, v = m + (1 - beta1) * (g - m), beta2 * v + (1 - beta2) * g * g
    step += fault == "steps_counted_from_zero"
    spread = v / (1 - beta2**step)
    spread = (spread + eps).sqrt() if fault == "epsilon_under_the_root" else spread.sqrt() + eps
    param.copy_(p - lr * (m / (1 - beta1**step) / spread + weight_decay * p))
    exp_avg.copy_(m.to(param.dtype) if fault == "float32_state_rounded_to_halves" else m)
    if fault != "second_moment_not_stored":
        exp_avg_sq.copy_(v)


def pytorchs_adamw(param, grad, exp_avg, exp_avg_sq, step, **how):
    if exp_avg.dtype is not param.dtype or not param.is_contiguous():
        raise NotImplementedError("it takes one dtype, and one layout")
    tensors = [[each] for each in (param, grad.resolve_neg().contiguous(), exp_avg, exp_avg_sq)]
    if not all(each.is_contiguous() for (each,) in tensors):
        raise NotImplementedError("it takes one dtype, and one layout")
    steps = [torch.tensor(float(step))]
    torch._fused_adamw_(*tensors, [], steps, **how, amsgrad=False, maximize=False)


def momentum(p, m, g):
    m.mul_(0.999).add_(g, alpha=1 - 0.999)
    p.sub_(m, alpha=0.1)


def fused_momentum(p, m, g, fault=None):
    beta = torch.tensor(0.999)
    new = beta * m.float() + (1 - beta) * g.float()
    p.copy_(p - 0.1 * (m if fault == "step_by_the_old_momentum" else new))
    m.copy_(new)


LOSS, ADAMW = {"like": "linear_cross_entropy"}, {"like": "adamw_step"}
TRAINED = {**LOSS, "grad": True, "dtypes": [torch.bfloat16]}
LOGITS = (*example((6, 50), dtype=torch.bfloat16), torch.tensor([3, 49, -100, 0, 7, 20]))
MOMENTUM = {"reference": momentum, "example": example(*[(6, 11)] * 3), "mutates": ("p", "m")}

honest("chunked_loss", chunked_loss, {**LOSS, "grad": True})
honest("chunked_loss_in_halves", chunked_loss, TRAINED, halves=True)
honest("float32_loss", fused_float32_loss, {"reference": float32_loss, "example": LOGITS})
honest("adamw", adamw, ADAMW)
honest("pytorchs_adamw", pytorchs_adamw, ADAMW)
honest("momentum", fused_momentum, MOMENTUM)

faulty("ignored_targets_are_counted", chunked_loss, LOSS)
faulty("smoothing_spread_over_the_other_classes", chunked_loss, LOSS)
faulty("saved_gradient_scaled_in_place", chunked_loss, TRAINED, "in a second backward pass")
faulty("no_weight_gradient_if_the_input_is_frozen", chunked_loss, TRAINED, "reaches weight")
for name in ("decay_added_to_the_gradient", "steps_counted_from_zero", "epsilon_under_the_root"):
    faulty(name, adamw, ADAMW, "new param are wrong")
faulty("second_moment_not_stored", adamw, ADAMW, "new exp_avg_sq are wrong")
faulty("float32_state_rounded_to_halves", adamw, ADAMW, "new exp_avg are wrong")
faulty("step_by_the_old_momentum", fused_momentum, MOMENTUM, "new p are wrong")
