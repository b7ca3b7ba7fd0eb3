"""What a PyTorch user can do about each reason for which a node stays."""

from __future__ import annotations

from collections.abc import Collection

# By words of the reason. The first that it contains applies.
_ADVICE = {
    "not known to be pure": "list it in pure= if it has no side effects",
    "storing it would add": "raise size_limit to store it",
    "a weight that requires gradients": "run under torch.no_grad(), or set requires_grad=False",
    "random numbers": "call eval() on the model if it is dropout",
    "changes its module's state": "call eval() on the model if it is a batch norm",
    "meta tensor": "load the weights first",
    "memory has been released": "load the weights first",
    "the caller gets it": "return a clone() of it, and the rest will fold",
    "computed each time it is read": "fold the plain module, or remove the parametrization",
    "mode that the graph sets": "compute it outside the `with` block",
    "with sdpa_kernel": "choose the kernel around the call of the model instead",
    "can change unnoticed": "keep its tensors in buffers, and its numbers in plain attributes",
}


def advised(reason: str, batch_norms: Collection[str] = ()) -> str:
    """Return a reason, followed by what would let the node fold, if anything would.

    `batch_norms` names the nodes that update statistics in training, which a reason may blame.
    """
    advice = next((advice for words, advice in _ADVICE.items() if words in reason), None)
    if advice is None and reason.partition(" by '")[2].removesuffix("'") in batch_norms:
        advice = "call eval() on the model"
    return f"{reason}: {advice}" if advice and not reason.startswith("evaluating") else reason
