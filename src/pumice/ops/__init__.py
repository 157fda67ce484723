"""The operations that a compiled function may use.

Called on plain arrays, outside a compiled function, each runs at once on its operands' device, or
else on the default one. They are defined in `pumice.opset`.
"""

from pumice import opset as _opset
from pumice.ops.eager import eager as _eager

add = _eager(_opset.arithmetic.add)
attention = _eager(_opset.attention.attention)
avg_pool2d = _eager(_opset.pooling.avg_pool2d)
clip = _eager(_opset.curves.clip)
concat = _eager(_opset.moves.concat)
conv2d = _eager(_opset.convolution.conv2d)
conv_transpose2d = _eager(_opset.convolution.conv_transpose2d)
exp = _eager(_opset.activations.exp)
gelu = _eager(_opset.activations.gelu)
l2_norm = _eager(_opset.norms.l2_norm)
layer_norm = _eager(_opset.norms.layer_norm)
lut = _eager(_opset.activations.lut)
matmul = _eager(_opset.product.matmul)
max_pool2d = _eager(_opset.pooling.max_pool2d)
mul = _eager(_opset.arithmetic.mul)
relu = _eager(_opset.activations.relu)
requantize = _eager(_opset.arithmetic.requantize)
resize = _eager(_opset.resizing.resize)
rms_norm = _eager(_opset.norms.rms_norm)
rope = _eager(_opset.attention.rope)
row_max = _eager(_opset.reductions.row_max)
rsqrt = _eager(_opset.activations.rsqrt)
scale = _eager(_opset.arithmetic.scale)
sigmoid = _eager(_opset.activations.sigmoid)
silu = _eager(_opset.activations.silu)
softmax = _eager(_opset.norms.softmax)
take = _eager(_opset.moves.take)
tanh = _eager(_opset.activations.tanh)
top_k = _eager(_opset.reductions.top_k)
where = _eager(_opset.logic.where)

__all__ = [name for name in dir() if hasattr(globals()[name], "__wrapped__")]
