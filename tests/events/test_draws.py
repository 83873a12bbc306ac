import numpy as np
import pytest

from tb_layerview._core.draws import Bfmi, Convergence, DrawKey, Draws
from tb_layerview._core.errors import FormatError
from tb_layerview._events import draws, payload

BLOCK = Draws(np.array([2, 4]), np.array([True, False]), np.ones((3, 2, 2)), (5,), np.array([0, 4]))
ENTRY = ["w", False, [5], "float64", 2]


def test_diagnoses_survive_with_their_infinities():
    found = [Convergence("w", 9, 8, np.inf, 2.5, 3.0, (0, 1, 1), 2, 4), Bfmi(9, 8, (0.5, 1.0))]
    assert draws.decode_diagnoses(draws.encode_diagnoses(found)) == found


@pytest.mark.parametrize("field", range(5))
@pytest.mark.parametrize("wrong", [None, "", -1, 2**70, [2], [-1], [[1]], 1.5])
def test_a_malformed_header_raises_format_error(field, wrong):
    record = payload.unpack(draws.encode({DrawKey("w"): BLOCK}))
    assert record.header["draws"] == [ENTRY]
    entry = [wrong if i == field else value for i, value in enumerate(ENTRY)]
    with pytest.raises(FormatError):
        draws.decode(payload.pack({"draws": [entry]}, record.arrays))


@pytest.mark.parametrize("name", ["steps0", "warmup0", "elements0", "values0"])
@pytest.mark.parametrize("shape", [(0,), (3,), (2, 2), (0, 2, 2)])
def test_an_array_of_the_wrong_shape_raises_format_error(name, shape):
    record = payload.unpack(draws.encode({DrawKey("w"): BLOCK}))
    with pytest.raises(FormatError):
        draws.decode(payload.pack(record.header, {**record.arrays, name: np.ones(shape, int)}))


@pytest.mark.parametrize("header", [{}, {"convergence": [{}], "bfmi": []}, {"convergence": [], "bfmi": [3]}])
def test_malformed_diagnoses_raise_format_error(header):
    with pytest.raises(FormatError):
        draws.decode_diagnoses(payload.pack(header))
