"""A YOLO detector that was exported to ONNX, which describes itself in its metadata."""

import numpy as np
import onnx_ir as ir
from PIL import Image

from ortserve.builder.detectors import detector_graph, detector_labels
from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.onnx_file import OnnxFile, OnnxOriginal
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.own_images import DETECTS_OBJECTS
from ortserve.config.source import Source
from ortserve.config.yolo import class_names, is_yolo, literal
from ortserve.errors import SourceError
from ortserve.graph.editing import Editor
from ortserve.tasks.common.image_recipe import ImageRecipe

_SAME_OBJECT = 0.7  # intersection over union, above which NMS keeps one box. These two are Ultralytics' defaults
_MOST_OBJECTS = 300
_USUAL_SIZE = 640
_FLOAT = ir.DataType.FLOAT.value
_LEAST_SCORE = 1e-3  # the order of ranked boxes below this is down to rounding


def yolo_model(file: OnnxFile, source: Source) -> LoadedModel:
    model = file.model
    metadata = model.metadata_props
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if not (is_yolo(metadata) and len(inputs) == len(model.graph.outputs) == 1 and len(inputs[0].shape or ()) == 4):
        raise SourceError(
            f"{source.path} is not a YOLO detector with its metadata (`names` and `stride`), so its input and output "
            "are not known. Export it again with Ultralytics, or serve it with `task: tensor` and hooks"
        )
    labels = detector_labels(source, class_names(metadata))
    (images,) = inputs
    batch, _, *sides = (size if isinstance(size, int) and size > 0 else None for size in images.shape or ())
    written = np.broadcast_to(literal(metadata.get("imgsz")) or _USUAL_SIZE, 2).tolist()
    height, width = (side or usual for side, usual in zip(sides, written, strict=True))
    blank = np.zeros((batch or 1, 3, height, width), (images.dtype or ir.DataType.FLOAT).numpy())
    (output,) = OnnxOriginal(model).run({str(images.name): blank}).values()
    _take_bytes(model, images, ir.Shape([batch or "batch", 3, height, width]))
    is_grid = _give_objects(model, output.shape[1:], len(labels), (width, height))
    recipe = ImageRecipe(
        resize=(height, width),
        fit="letterbox",
        resample=Image.Resampling.BILINEAR,
        crop=None,
        scale=1 / 255,
        mean=(0, 0, 0),
        std=(1, 1, 1),
    )
    nms = {"overlap": _SAME_OBJECT, "most": _MOST_OBJECTS} if is_grid else None
    return LoadedModel(
        DETECTS_OBJECTS,
        {MAIN_GRAPH: detector_graph(OnnxOriginal(model), recipe, source, batch, is_grid)},
        recipe.model_dump() | {"labels": labels, "most_objects": None, "clips": True, "nms": nms},
        files=file.data_files,
    )


def _take_bytes(model: ir.Model, images: ir.Value, shape: ir.Shape) -> None:
    editor = Editor(model)
    image = ir.val("image", ir.DataType.UINT8, shape)
    scaled = editor.add("Div", editor.add("Cast", image, to=_FLOAT), np.float32(255))
    editor.replace(images, editor.add("Cast", scaled, to=(images.dtype or ir.DataType.FLOAT).value))
    model.graph.inputs[model.graph.inputs.index(images)] = image
    editor.finish()


def _give_objects(model: ir.Model, shape: tuple[int, ...], classes: int, size: tuple[int, int]) -> bool:
    """`shape` is that of the output for one image. Returns whether it is a grid, which still needs NMS."""
    editor = Editor(model)
    rows = editor.add("Cast", model.graph.outputs[0], to=_FLOAT)
    metadata = model.metadata_props

    def columns(start: int, end: int) -> ir.Value:
        return editor.add("Slice", rows, [start], [end], [2])

    options = literal(metadata.get("args")) or {}
    says_ranked = options.get("nms") or literal(metadata.get("end2end"))
    is_grid = True
    if len(shape) == 2 and shape[0] == 4 + classes and not says_ranked:  # YOLOv8 and later
        rows = editor.add("Transpose", rows, perm=[0, 2, 1])
        boxes, scores = columns(0, 4), columns(4, 4 + classes)
    elif shape[1:] == (5 + classes,) and "task" not in metadata:  # YOLOv5, with a score for being any object
        boxes, scores = columns(0, 4), editor.add("Mul", columns(4, 5), columns(5, 5 + classes))
    elif shape[1:] == (6,):  # two corners, a score and a class
        is_grid = False
        starts, ends = columns(0, 2), columns(2, 4)
        centres = editor.add("Div", editor.add("Add", starts, ends), np.float32(2))
        counts = editor.add("Cast", editor.add("Greater", columns(4, 5), np.float32(_LEAST_SCORE)), to=_FLOAT)
        boxes = editor.add("Mul", editor.add("Concat", centres, editor.add("Sub", ends, starts), axis=2), counts)
        is_class = editor.add("Equal", columns(5, 6), np.arange(classes, dtype=np.float32))
        scores = editor.add("Mul", editor.add("Cast", is_class, to=_FLOAT), editor.add("Mul", columns(4, 5), counts))
    else:
        raise SourceError(
            f"its output has the shape {list(shape)}, unlike that of a YOLO detector of {classes} classes; "
            "serve it with `task: tensor` and hooks"
        )
    objects = editor.add("Concat", editor.add("Div", boxes, np.array(size * 2, np.float32)), scores, axis=2)
    objects.name = "objects"
    objects.dtype = ir.DataType.FLOAT
    model.graph.outputs[0] = objects
    editor.finish()
    return is_grid
