"""The smallest model that shows whether a backend works: y = Relu(x) on float[2], at opset 14."""

import numpy as np

# Serialised, since workers do not import onnx.
TRIAL = bytes.fromhex(
    "08073a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020802"
    "620f0a0179120a0a08080112040a02080242040a00100e"
)
TRIAL_FEEDS = {"x": np.array([-1, 2], np.float32)}
