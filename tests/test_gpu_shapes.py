"""A GPU compiles a kernel for the first shapes that it meets, and must not reuse it for shapes that need another."""

from itertools import product

import numpy as np
import onnx_ir as ir
import pytest

from ortserve.graph.files import save_graph
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session
from tests.support import tiny
from tests.support.devices import GPU_PROVIDERS, usual_target

BOOLEANS = "p = Less(a, half)  q = Less(b, half)"
STEPS = [
    *(f"{BOOLEANS}  r = {name}(p, q)  y = Cast<to = 1>(r)" for name in ("And", "Or", "Xor", "Equal")),
    *(f"y = {name}(a, b)" for name in ("Add", "Mul", "Max", "Div")),
    "r = Less(a, b)  y = Cast<to = 1>(r)",
    f"{BOOLEANS}  y = Where(p, b, half)",
    f"{BOOLEANS}  y = Where(q, half, a)",
    f"{BOOLEANS}  s = Shape(b)  r = Expand(p, s)  y = Cast<to = 1>(r)",
    "s = Shape(b)  y = Expand(a, s)",
    "c = Add(a, b)  t = Transpose<perm = [0, 2, 1]>(c)  y = MatMul(c, t)",
    "c = Add(a, b)  y = Softmax(c)",
    "c = Add(a, b)  m = ReduceMean(c, last)  y = Concat<axis = 2>(m, c)",
]


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
@pytest.mark.parametrize("steps", STEPS)
def test_an_answer_does_not_depend_on_the_shapes_that_ran_before(tmp_path, provider, steps):
    constants = "float half = {0.5}, int64[1] last = {-1}"
    graph = f"g (float[A, B, C] a, float[D, E, F] b) => (float[?, ?, ?] y) <{constants}> {{ {steps} }}"
    cpu = Session(file := tiny.save_onnx(tmp_path / "m.onnx", graph), usual_target("cpu"), Resources(1))
    provider_of(target := usual_target(provider)).make_safe(model := ir.load(file), target)
    save_graph(model, file := tmp_path / "safe.onnx")
    gpu, random = Session(file, target, Resources(1)), np.random.default_rng(0)
    assert gpu.execution.provider == provider
    for whole, kept in product([(2, 4, 8), (3, 5, 7), (2, 6, 2), (4, 36, 36)], product((0, 1), repeat=6)):
        a, b = (random.random(shape, np.float32) for shape in np.where(np.reshape(kept, (2, 3)), whole, 1))
        inputs = {"a": a, "b": b}
        np.testing.assert_allclose(
            gpu.run(inputs)["y"], cpu.run(inputs)["y"], rtol=1e-4, err_msg=f"{a.shape} {b.shape}"
        )
