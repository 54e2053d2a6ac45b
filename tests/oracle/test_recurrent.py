import numpy as np
import pytest
from against_runtime import check, label, node, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, *more, steps=6, width=16, **attributes):
    rows = (2 if attributes.get("direction") == "bidirectional" else 1, GATES[op] * width)
    weights = normal(*rows, 9, scale=0.3), normal(*rows, width, scale=0.8 / width**0.5)
    bias, outputs = normal(rows[0], 2 * rows[1], scale=0.3), 3 if op == "LSTM" else 2
    return node(
        op, normal(steps, 3, 9), *weights, bias, *more, hidden_size=width, outputs=outputs, **attributes
    )


HEALTHY = [
    *(recurrent(op, steps=300, width=64) for op in GATES),
    *(recurrent(op, np.int32([6, 2, 0]), normal(2, 3, 16), direction="bidirectional") for op in GATES),
    *(recurrent(op, direction="reverse", clip=3.0) for op in GATES),
    recurrent("RNN", activations=["Relu"]),
    recurrent("GRU", linear_before_reset=1),
    recurrent("GRU", activations=["HardSigmoid", "Softsign"], activation_alpha=[0.3], activation_beta=[0.4]),
    recurrent("LSTM", None, None, normal(1, 3, 16), normal(1, 48, scale=0.3)),
]


@pytest.mark.parametrize("case", HEALTHY, ids=label)
def test_the_runtime_is_accepted_and_a_fault_is_not(case):
    check(case)
