"""torch's private parts are used in one file, and the installed torch still has each of them."""

import ast
import inspect
import re
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from ortserve import torch_internals
from tests.support.wrapping import random

FILE = Path(torch_internals.__file__)
SOURCE = FILE.parents[1]
TREE = ast.parse(FILE.read_text())

# Private in all but name.
UNDOCUMENTED = {"shape_env", "py_kernels", "fw_metadata", "next_id", "inner_exception", "var_to_range", "sloc"}
SYMBOLIC_NODE = re.compile(r"\.node\.(expr|hint)$")
MODULE_PROTOCOL = {"_apply", "_load_from_state_dict", "_modules"}
NOT_TORCHS = {"_make", "_fields", "_asdict", "_replace", "_exit", "_is_hf_initialized"}
# ort_moe does not import ortserve.
EXCEPTIONS = {("ort_moe/utils.py", "_set_params_and_buffers_to_ignore_for_model")}


@contextmanager
def relying_on(name):
    try:
        yield
    except Exception as error:
        message = f"torch {torch.__version__} has moved or changed {name}; fix service/ortserve/{FILE.name}: {error!r}"
        pytest.fail(message, pytrace=False)


def imports(tree):
    """Yields each name that an import binds, its dotted path, and the dotted path that is imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                root = each.name.partition(".")[0]
                yield each.asname or root, each.name if each.asname else root, each.name
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield each.asname or each.name, *[f"{node.module}.{each.name}"] * 2


def torch_paths(tree):
    """The dotted path of each expression that starts at something imported from torch."""
    roots = {name: path for name, path, _ in imports(tree) if path.partition(".")[0] == "torch"}
    paths = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            root, dot, rest = text.partition(".")
            if root in roots:
                paths[node] = roots[root] + dot + rest
    return paths


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def test_every_imported_name_exists_and_takes_our_arguments():
    paths = torch_paths(TREE)
    for path in sorted(set(paths.values())):
        with relying_on(path):
            resolve_name(path)
    for call in ast.walk(TREE):
        if isinstance(call, ast.Call) and (path := paths.get(call.func)):
            keywords = {each.arg: None for each in call.keywords}
            if path.endswith("config.patch"):
                for name in keywords:
                    with relying_on(setting := path.removesuffix("patch") + name):
                        resolve_name(setting)
            elif not inspect.isbuiltin(function := resolve_name(path)):
                with relying_on(f"the arguments of {path}"):
                    inspect.signature(function).bind(*call.args, **keywords)


def test_the_private_attributes_of_tensors_modules_and_operators():
    with relying_on("Tensor._version"):
        before = torch_internals.tensor_version(tensor := torch.ones(1))
        assert torch_internals.tensor_version(tensor.add_(1)) > before
    with relying_on("RemovableHandle.next_id"):
        before = torch_internals.hooks_registered()
        nn.ReLU().register_forward_hook(print)
        assert torch_internals.hooks_registered() > before
    for name in (*torch_internals.MODULE_FORWARD_CONTAINERS, *torch_internals.MODULE_STATE_CONTAINERS):
        with relying_on(f"Module.{name}"):
            assert name in vars(nn.Module())
    for name in (torch_internals.MODULE_COMPILED_CALL, *MODULE_PROTOCOL):
        with relying_on(f"Module.{name}"):
            getattr(nn.Module(), name)
    with relying_on("OpOverload.py_kernels or OpOverload._dispatch_cache"):
        torch_internals.decompositions_of([lstm := torch.ops.aten.lstm.input])
        torch_internals.set_composite_kernel(lstm, torch_internals.composite_kernel(lstm))
    with relying_on("OpOverload._can_decompose"):
        assert torch_internals.decomposes_itself(torch.ops.aten.linear.default)
    with relying_on("DistributedDataParallel._set_params_and_buffers_to_ignore_for_model (in ort_moe/utils.py)"):
        assert nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model


def test_the_private_attributes_of_symbolic_sizes():
    with relying_on("FakeTensorMode.from_tensor"):
        _, _, (fake,) = torch_internals.fake_inputs([], [torch.ones(5, 7)])
        rows, columns = fake.shape
    with relying_on("SymInt.node.hint"):
        assert [torch_internals.example_size(each) for each in (rows, 0, 3)] == [5, 0, 3]
    with relying_on("SymInt.node.shape_env"):
        environment = torch_internals.ShapeEnvironment(rows)
        assert torch_internals.example_size(rows.node.shape_env.create_unbacked_symint()) == 2
    with relying_on("ShapeEnv.suppress_guards"), torch_internals.suppress_shape_guards([fake]):
        assert rows < 6
    assert rows < 9
    assert columns == 7
    with relying_on("SymInt.node.expr or SymInt.node._expr"):
        assert torch_internals.size_expression(columns) == 7
        row_symbol, column_symbol = map(torch_internals.original_size_expression, (rows, columns))
        assert column_symbol.is_Symbol
    with relying_on("ShapeEnv.guards or ShapeGuard.sloc.framework_loc"):
        assert next(environment.guards()) == (row_symbol < 9, False)
    with relying_on("ShapeEnv.var_to_range"):
        assert environment.bounds(row_symbol) == (2, 8)
    with relying_on("ShapeEnv.replacements"):
        assert environment.replacement(column_symbol) == 7
    with relying_on("ShapeEnv.deferred_runtime_asserts"):
        torch._check((unknown := rows.node.shape_env.create_unbacked_symint()) > 3)
        (assertion,) = environment.runtime_assertions()
        assert assertion.free_symbols == {torch_internals.size_expression(unknown)}


def test_the_private_attributes_of_compiled_calls():
    counts, backward_inputs = [], []

    def forward(graph):
        counts.append(torch_internals.forward_result_count())
        return graph

    def backward(graph):
        backward_inputs.extend(graph.graph.find_nodes(op="placeholder"))
        return graph

    with relying_on("aot_autograd or TracingContext.fw_metadata.num_forward_returns"):
        backend = torch_internals.autograd_backend(forward, backward, forward, {})
        first = torch_internals.next_autograd_node_number()
        result = torch.compile(lambda x: x.sin(), backend=backend)(random(2).requires_grad_())
        assert counts == [1]
    with relying_on("the autograd node's _sequence_nr"):
        assert torch_internals.autograd_node_number(result.grad_fn) >= first
    with relying_on("the name CompiledFunctionBackward"):
        assert torch_internals.is_compiled_autograd_node(result.grad_fn)
    with relying_on("the name of a backward graph's `tangents` inputs"):
        result.sum().backward()
        assert list(map(torch_internals.is_gradient_input, backward_inputs)) == [False, True]
    with relying_on("BackendCompilerFailed.inner_exception"):
        with pytest.raises(RuntimeError) as caught:
            torch.compile(lambda x: x.cos(), backend=lambda *_: 1 / 0)(random(2))
        assert isinstance(torch_internals.wrapped_error(caught.value), ZeroDivisionError)


def test_the_private_attributes_of_the_onnx_registry():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    for name in ("functions.items", "register_op"):
        with relying_on(f"ONNXRegistry.{name}"):
            attrgetter(name)(ONNXRegistry())


def private_uses(tree, own_names):
    """Types are unknown here, so in a file that imports torch, a private name that we do not define is torch's."""
    from_torch = [path for _, _, path in imports(tree) if path.partition(".")[0] == "torch"]
    for path in from_torch:
        if any(is_private(part) or part == "experimental" for part in path.split(".")):
            yield path
    if not from_torch:
        return
    paths = torch_paths(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            name, text = node.attr, ast.unparse(node)
            if re.search(r"\baten\.\w+$", text):
                continue
            if SYMBOLIC_NODE.search(text) or (node in paths and (is_private(name) or name == "experimental")):
                yield name
                continue
            if re.fullmatch(r"self\.\w+", text) and name in own_names:
                continue
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value
        else:
            continue
        torchs = hasattr(torch.Tensor, name) or hasattr(nn.Module(), name)
        foreign = is_private(name) and (torchs or (isinstance(node, ast.Attribute) and name not in own_names))
        if name in UNDOCUMENTED or (foreign and name not in MODULE_PROTOCOL | NOT_TORCHS):
            yield name


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_no_other_source_file_uses_a_private_part_of_torch():
    files = [file for file in SOURCE.rglob("*.py") if file != FILE]
    trees = {file.relative_to(SOURCE).as_posix(): ast.parse(file.read_text()) for file in files}
    own_names = {name for tree in trees.values() for name in defined_names(tree)}
    found = {(file, use) for file, tree in trees.items() for use in private_uses(tree, own_names)}
    assert found == EXCEPTIONS, f"use torch's private parts only through service/ortserve/{FILE.name}"


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.onnx import _internal",
        "from torch.fx.experimental.symbolic_shapes import ShapeEnv",
        "torch.fx.experimental.proxy_tensor",
        "torch._foreach_add",
        "tensor._version",
        "getattr(tensor, '_version')",
        "vars(module)['_forward_hooks']",
        "operator._can_decompose()",
        "size.node.hint",
        "mode.shape_env",
    ],
)
def test_the_search_finds(code):
    assert list(private_uses(ast.parse(f"import torch\n{code}"), {"_version"}))
