import numpy as np
import pytest

import tb_layerview as lv
from tests.media.reading import op_graph, summaries

pytestmark = pytest.mark.slow


def test_a_tf_function_is_traced_and_not_run_and_several_share_a_run(tmp_path):
    import tensorflow as tf

    calls, table = tf.Variable(0), np.ones((100, 100), np.float32)

    @tf.function
    def step(x):
        calls.assign_add(1)
        return tf.matmul(x, table, name="product")

    lv.tensorflow.log_graph(step, "ignored without a recorder")
    step(table)
    with lv.Recorder(tmp_path):
        lv.tensorflow.log_graph(step, table)
        lv.tensorflow.log_graph(step, table)
        lv.tensorflow.log_graph(step, tf.TensorSpec([None, 100]))
        lv.tensorflow.log_graph(lambda x: tf.tanh(x), table, name="plain")
        lv.tensorflow.log_graph(step.get_concrete_function(table), name="concrete")
    assert int(calls) == 1
    assert set(summaries(tmp_path / "train")) == {"step", "step (2)", "plain", "concrete"}
    graph = op_graph(tmp_path / "train", "step")
    assert graph["product"].op == "MatMul"
    assert sum(node.ByteSize() for node in graph.values()) < table.nbytes / 10
    with pytest.raises(lv.LayerViewError, match="not int"):
        lv.tensorflow.log_graph(3)


def test_a_pytorch_graph_follows_the_data_and_leaves_the_model_as_it_was(tmp_path):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(inplace=True))
            self.norm, self.frozen = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4).eval()

        def forward(self, batch):
            x = batch["x"]
            return {"y": self.norm(self.block(x).add(x) if x.sum() > 0 else x), "noise": torch.rand(1)}

    model, random = Net(), torch.get_rng_state()
    with lv.Recorder(tmp_path):
        lv.torch.log_graph(model, {"x": torch.ones(2, 4)})
        lv.torch.log_graph(torch.compile(model.block, backend="eager"), torch.ones(2, 4), name="compiled")
    graph = op_graph(tmp_path / "train", "Net")
    assert graph["block/0/linear"].input == ["input", "block/0/weight", "block/0/bias"]
    assert graph["add"].input == ["block/1/relu", "input"]
    assert graph["output"].input == ["norm/batch_norm"]
    assert op_graph(tmp_path / "train", "compiled")["output"].input == ["1/relu"]
    assert (model.training, model.norm.training, model.frozen.training) == (True, True, False)
    assert model.norm.num_batches_tracked == 0 and torch.equal(random, torch.get_rng_state())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
