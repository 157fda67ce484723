"""Small ONNX models, written in ONNX's own text form, and ONNX Runtime to judge them."""

import numpy as np
import onnx
import onnxruntime


def model(text, opset=17, **weights):
    """`text` is `(inputs) => (outputs) { nodes }`. A Python float among the weights is float32."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]> test '
    proto = onnx.parser.parse_model(header + text)
    for name, value in weights.items():
        array = np.float32(value) if isinstance(value, float) else value
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return proto.SerializeToString()


def peer(source, threads=1, *, rewrites=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not rewrites:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without VNNI, its int8 kernels otherwise saturate their sums at 16 bits.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(source, options)


def correlation(a, b):
    """After centring, without which all classifiers' logits look alike."""
    return float(np.corrcoef(np.ravel(a), np.ravel(b))[0, 1])


def titles(session, feeds):
    """The names of the ops that a run is made of."""
    lines = [line for line in session.explain(feeds).splitlines() if " -> " in line]
    return [line.split(". ", 1)[1].split(" [")[0] for line in lines]
