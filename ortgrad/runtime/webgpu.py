"""Loading a model on the WebGPU provider, which is a plugin of ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from ortgrad.errors import OrtgradError
from ortgrad.runtime.ort import PROVIDERS, ort

PROVIDER = "WebGpuExecutionProvider"
_OLDEST = (1, 32)  # The oldest release that is known to keep values on the device.
_INSTALL = "Install ortgrad's [webgpu] extra: `pip install -U onnxruntime onnxruntime-ep-webgpu`."


@functools.cache
def adapter() -> Any:
    """ONNX Runtime's handle for the provider. The provider itself picks the fastest GPU."""
    if tuple(map(int, ort().__version__.split(".")[:2])) < _OLDEST:
        raise OrtgradError(f"ONNX Runtime {ort().__version__} is too old for WebGPU. {_INSTALL}")
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise OrtgradError(f"The WebGPU provider is not installed. {_INSTALL}") from None
    _register(plugin.get_library_path())
    if not _adapters():
        raise OrtgradError(
            "WebGPU found no GPU. It needs a driver for Vulkan, Metal or Direct3D 12."
        )
    return _adapters()[0]


@functools.cache
def _register(library: str) -> None:
    if not _adapters():  # The application may have registered it already.
        ort().register_execution_provider_library("ortgrad-webgpu", library)


def _adapters() -> list[Any]:
    return [device for device in ort().get_ep_devices() if device.ep_name == PROVIDER]


def load(model: bytes, options: Any, on_cpu: Iterable[str]) -> Any:
    """An InferenceSession that leaves the named nodes to the CPU, and any that have no kernel."""
    settings = {"enableInt64": "1", "forceCpuNodeNames": "\n".join(on_cpu)}
    # In the default layout, channels last, the plugin 0.4's Conv is wrong for 6 input channels.
    settings["preferredLayout"] = "NCHW"
    options.add_provider_for_devices([adapter()], settings)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort().InferenceSession(model, options, enable_fallback=False)
    if PROVIDER not in session.get_providers():
        raise OrtgradError(f"ONNX Runtime could not start its {PROVIDER}.")
    return session


def nodes_on_cpu(session: Any) -> list[Any]:
    """The nodes that were left to the CPU. Each has a `name` and an `op_type`."""
    parts = session.get_provider_graph_assignment_info()
    return [node for part in parts if part.ep_name == PROVIDERS["cpu"] for node in part.get_nodes()]
