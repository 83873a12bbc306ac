"""Records a layer's output with its activation function, as the training engine does."""

from tb_layerview._measuring import pooling


def record_outputs(session, outputs, step):
    """`outputs` holds an array and the name of its function, by path."""
    calls = {path: [pooling.measure(x, function, -1, stable=True)] for path, (x, function) in outputs.items()}
    session.tensors.add_histograms(pooling.pooled(calls, session.guard), "activations", step)
