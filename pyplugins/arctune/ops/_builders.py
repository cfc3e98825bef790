"""One typed function for each op. Each takes tensor names and returns an `onnx.NodeProto`."""

from onnx import NodeProto, TensorProto

from arctune.ops.node import make_node


def softmax(x: str, *, y: str, axis: int = -1, name: str | None = None) -> NodeProto:
    """y = exp(x) / sum(exp(x)) along `axis`."""
    return make_node("Softmax", [x], [y], name, axis=axis)


def softmax_grad(y: str, dy: str, *, dx: str, axis: int = -1, name: str | None = None) -> NodeProto:
    """dx = y * (dy - sum(dy * y)) along `axis`."""
    return make_node("SoftmaxGrad", [y, dy], [dx], name, axis=axis)


def cross_entropy(
    x: str,
    label: str,
    *,
    loss: str,
    soft_label: bool = False,
    ignore_index: int = -100,
    name: str | None = None,
) -> NodeProto:
    """The cross-entropy of each row of the probabilities `x`."""
    return make_node(
        "CrossEntropy", [x, label], [loss], name, soft_label=soft_label, ignore_index=ignore_index
    )


def cross_entropy_grad(
    x: str,
    label: str,
    dloss: str,
    *,
    dx: str,
    soft_label: bool = False,
    ignore_index: int = -100,
    name: str | None = None,
) -> NodeProto:
    """dx = -dloss * label / x, with a hard label read as a one-hot row."""
    attributes = {"soft_label": soft_label, "ignore_index": ignore_index}
    return make_node("CrossEntropyGrad", [x, label, dloss], [dx], name, **attributes)


def margin_cross_entropy(
    logits: str,
    label: str,
    *,
    loss: str,
    softmax: str | None = None,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    name: str | None = None,
) -> NodeProto:
    """Softmax cross-entropy of `scale` * cosines, the target's at cos(m1 * angle + m2) - m3."""
    return make_node(
        "MarginCrossEntropy",
        [logits, label],
        [loss, softmax],
        name,
        margin1=margin1,
        margin2=margin2,
        margin3=margin3,
        scale=scale,
        ignore_index=ignore_index,
    )


def margin_cross_entropy_grad(
    logits: str,
    label: str,
    dloss: str,
    *,
    dlogits: str,
    loss: str | None = None,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    name: str | None = None,
) -> NodeProto:
    """The gradient of `margin_cross_entropy`, and the loss too when `loss` is named."""
    return make_node(
        "MarginCrossEntropyGrad",
        [logits, label, dloss],
        [dlogits, loss],
        name,
        margin1=margin1,
        margin2=margin2,
        margin3=margin3,
        scale=scale,
        ignore_index=ignore_index,
        detach_margin=detach_margin,
    )


def shuffle_batch(
    x: str,
    seed: str | None = None,
    *,
    out: str,
    shuffle_idx: str,
    seed_out: str,
    startup_seed: int = 0,
    name: str | None = None,
) -> NodeProto:
    """out[i] = x[shuffle_idx[i]], for the permutation of `seed`, or else of `startup_seed`."""
    outputs = [out, shuffle_idx, seed_out]
    return make_node("ShuffleBatch", [x, seed], outputs, name, startup_seed=startup_seed)


def shuffle_batch_grad(
    dout: str, shuffle_idx: str, *, dx: str, name: str | None = None
) -> NodeProto:
    """dx[shuffle_idx[i]] = dout[i]."""
    return make_node("ShuffleBatchGrad", [dout, shuffle_idx], [dx], name)


def adagrad(
    param: str,
    grad: str,
    moment: str,
    learning_rate: str,
    grad_scale: str | None = None,
    master_param: str | None = None,
    *,
    param_out: str,
    moment_out: str,
    master_param_out: str | None = None,
    epsilon: float = 1e-6,
    name: str | None = None,
) -> NodeProto:
    """moment += grad^2, then param -= learning_rate * grad / (sqrt(moment) + epsilon)."""
    inputs = [param, grad, moment, learning_rate, grad_scale, master_param]
    outputs = [param_out, moment_out, master_param_out]
    return make_node("Adagrad", inputs, outputs, name, epsilon=epsilon)


def sparse_adagrad(
    param: str,
    rows: str,
    grad: str,
    moment: str,
    learning_rate: str,
    grad_scale: str | None = None,
    master_param: str | None = None,
    *,
    param_out: str,
    moment_out: str,
    master_param_out: str | None = None,
    epsilon: float = 1e-6,
    name: str | None = None,
) -> NodeProto:
    """`adagrad` on the named rows only, after summing the gradients of repeated rows."""
    inputs = [param, rows, grad, moment, learning_rate, grad_scale, master_param]
    outputs = [param_out, moment_out, master_param_out]
    return make_node("SparseAdagrad", inputs, outputs, name, epsilon=epsilon)


def margin_head(
    embeddings: str,
    centres: str,
    label: str,
    dloss: str,
    rows: str | None = None,
    *,
    loss: str,
    dembeddings: str,
    log_sum: str,
    squared_norm: str | None = None,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    products: int = TensorProto.FLOAT16,
    name: str | None = None,
) -> NodeProto:
    """The margin loss of the cosines between embeddings and centres, and its gradient."""
    return make_node(
        "MarginHead",
        [embeddings, centres, label, dloss, rows],
        [loss, dembeddings, log_sum, squared_norm],
        name,
        margin1=margin1,
        margin2=margin2,
        margin3=margin3,
        scale=scale,
        ignore_index=ignore_index,
        detach_margin=detach_margin,
        products=products,
    )


def margin_head_adagrad(
    centres: str,
    moment: str,
    embeddings: str,
    label: str,
    dloss: str,
    log_sum: str,
    learning_rate: str,
    grad_scale: str | None = None,
    rows: str | None = None,
    *,
    centres_out: str,
    moment_out: str,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    products: int = TensorProto.FLOAT16,
    epsilon: float = 1e-6,
    name: str | None = None,
) -> NodeProto:
    """`adagrad` on the centres of the `margin_head` that gave `log_sum`."""
    return make_node(
        "MarginHeadAdagrad",
        [centres, moment, embeddings, label, dloss, log_sum, learning_rate, grad_scale, rows],
        [centres_out, moment_out],
        name,
        margin1=margin1,
        margin2=margin2,
        margin3=margin3,
        scale=scale,
        ignore_index=ignore_index,
        detach_margin=detach_margin,
        products=products,
        epsilon=epsilon,
    )
