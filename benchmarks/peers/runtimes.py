"""The eager model in ONNX Runtime and OpenVINO, each quantised to int8 by its own tools."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peers.eager import Eager, embed
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.engine.timing import random_pass
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.quantization.samples import MOST_CHATS, read_chats, sample

Logits = Callable[[Pass], Tensor]


def peers(checkpoint: Checkpoint, threads: int, work: Path) -> dict[str, Logits]:
    """Converting takes minutes, so its results are kept in `work`."""
    folder = work / f"peers-{max(path.stat().st_mtime_ns for path in checkpoint.files)}"
    _switch_telemetry_off()
    import onnxruntime
    import openvino

    if not (folder / "complete").exists():
        _convert(checkpoint, folder)
        (folder / "complete").touch()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores for the next contender
    session = onnxruntime.InferenceSession(folder / "int8.onnx", options, providers=["CPUExecutionProvider"])

    def in_openvino(name: str, **properties: object) -> Logits:
        properties |= {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        request = openvino.Core().compile_model(folder / f"{name}.xml", "CPU", properties).create_infer_request()
        return lambda pass_: torch.from_numpy(request.infer(_inputs(checkpoint, pass_), share_outputs=True)[0])

    return {
        "ONNX Runtime": lambda pass_: torch.from_numpy(session.run(None, _inputs(checkpoint, pass_))[0]),
        "OpenVINO, static": in_openvino("static"),
        "OpenVINO, dynamic": in_openvino(
            "dynamic", INFERENCE_PRECISION_HINT="f32", DYNAMIC_QUANTIZATION_GROUP_SIZE="128"
        ),
    }


def _switch_telemetry_off() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # as if it were not installed


def _inputs(checkpoint: Checkpoint, pass_: Pass) -> dict[str, Any]:
    return {"x": embed(checkpoint, pass_.ids).numpy(), "outputs": torch.tensor(pass_.outputs).numpy()}


class _Product(nn.Module):
    """Exports as MatMul, which both quantisers know, where `nn.Linear` gives Gemm."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(linear.weight.T.contiguous(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight


def _convert(checkpoint: Checkpoint, folder: Path) -> None:
    import nncf
    import openvino
    from onnxruntime import quantization

    folder.mkdir(parents=True, exist_ok=True)
    exported = folder / "float.onnx"
    _export(checkpoint, exported)
    # Without VNNI, full-range weights saturate. Seven bits cost no time.
    quantization.quantize_dynamic(
        exported,
        folder / "int8.onnx",
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,
        extra_options={"MatMulConstBOnly": True},
    )

    samples = [_inputs(checkpoint, sample(checkpoint, chat)[0]) for chat in read_chats().calibration[:MOST_CHATS]]
    static = nncf.quantize(
        openvino.Core().read_model(exported),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE,
            disable_bias_correction=True,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
        ),
    )
    openvino.save_model(static, folder / "static.xml", compress_to_fp16=False)
    dynamic = nncf.compress_weights(openvino.Core().read_model(exported), mode=nncf.CompressWeightsMode.INT8_ASYM)
    openvino.save_model(dynamic, folder / "dynamic.xml", compress_to_fp16=False)
    exported.unlink()


def exportable(checkpoint: Checkpoint) -> nn.Module:
    model = Eager(checkpoint)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, _Product(module))
    return model


def _export(checkpoint: Checkpoint, path: Path) -> None:
    model = exportable(checkpoint)
    example = _inputs(checkpoint, random_pass(32, checkpoint.config.vocab_size))
    with warnings.catch_warnings(action="ignore"):  # the tracing exporter is deprecated
        torch.onnx.export(
            model,
            tuple(map(torch.from_numpy, example.values())),
            path,
            dynamo=False,
            opset_version=17,
            do_constant_folding=False,
            input_names=list(example),
            output_names=["logits"],
            dynamic_axes={"x": {0: "rows"}, "outputs": {0: "wanted"}, "logits": {0: "wanted"}},
        )
