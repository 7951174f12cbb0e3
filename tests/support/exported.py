"""Run a model through ONNX Runtime."""

import numpy as np
import onnxruntime
import torch

import dolfinx_nn as dnn


class Exported:
    """A model's ONNX file. A call gives the outputs by name."""

    def __init__(self, model, folder, grad=False):
        self.path = folder / "model.onnx"
        dnn.export_onnx(model, self.path, grad=grad)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.path, options)

    def __call__(self, x, **more):
        inputs = {name: np.asarray(given, float) for name, given in (more | {"x": x}).items()}
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, inputs)))


def flat(y, gradient=False):
    """``(n, ...)`` values or gradients, in the shape of a file's output."""
    y = torch.as_tensor(y).numpy(force=True)
    if np.iscomplexobj(y):
        y = np.stack([y.real, y.imag], y.ndim - gradient)
    last = y.shape[y.ndim - gradient :]
    return y.reshape(len(y), int(np.prod(y.shape[1 : y.ndim - gradient])), *last)
